"""`waggle trial`."""

import math
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from pydantic_core import to_json

from template.cli.common import DataOption, JsonOption, console, plain_table, settings_of, showing_progress
from template.errors import WaggleError
from template.files import write_atomically
from template.report.logs import as_text
from template.settings import Compute
from template.spec import Spec, load_spec, with_settings

if TYPE_CHECKING:
    from template.trial.compare import Result

MOST_RECIPES = 12
Changes = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="FIELD=VALUES", help="Change the spec, or compare: inner.lr=0.01,0.02,0.04."),
]


def _alternatives(change: str) -> list[str]:
    """A value that is itself a list, a table or a quoted text is not split."""
    name, _, values = change.partition("=")
    if "," not in values or values.lstrip().startswith(tuple("[{\"'")):
        return [change]
    return list(dict.fromkeys(f"{name.strip()}={value.strip()}" for value in values.split(",") if value.strip()))


def recipes_of(spec: Spec, changes: Sequence[str]) -> dict[str, Spec]:
    """Every combination of the values that are given, labelled with those that differ. Raises WaggleError."""
    choices = [_alternatives(change) or [change] for change in changes]
    if (count := math.prod(map(len, choices))) > MOST_RECIPES:
        raise WaggleError(f"--set makes {count} combinations, and a trial takes {MOST_RECIPES}. Give fewer values.")
    recipes = {}
    for chosen in product(*choices):
        label = " ".join(one for one, among in zip(chosen, choices, strict=True) if len(among) > 1)
        recipes[as_text(label)] = with_settings(spec, chosen)
    if len({recipe.data.model_dump_json() for recipe in recipes.values()}) > 1:
        raise WaggleError("Losses on different data cannot be compared. Run a trial for each.")
    return recipes


def _loss(value: float) -> str:
    return f"{value:.4f}" if math.isfinite(value) else "diverged"


def _worth(result: "Result", miners: int) -> str:
    if result.machines is None:
        return "under 1"
    return f"{result.machines:.1f}" if result.machines < miners else f"{miners} or more"


def _print(results: Mapping[str, "Result"], miners: int) -> None:
    out = console()
    rows = (
        [
            label,
            *(_loss(curve.end) for curve in (result.solo, result.swarm, result.ddp)),
            f"{result.merged_share:.0%}",
            "-" if result.gap_closed is None else f"{result.gap_closed:.2f}",
            _worth(result, miners),
        ]
        for label, result in results.items()
    )
    out.print("Held-out loss after the same time:")
    out.print(plain_table(("", "1 machine", "swarm", f"DDP of {miners}", "merged", "gap closed", "machines"), rows))
    label, best = min(results.items(), key=lambda item: item[1].swarm.end)
    out.print(
        f"{f'At its best, with {label}, the' if label else 'The'} swarm of {miners} is worth {_worth(best, miners)} "
        "machines under DDP."
    )
    out.print(f"Its sync takes {best.sync_share:.0%} of a round.")


def _drawn(results: Mapping[str, "Result"], miners: int) -> str:
    """Every swarm, and each baseline at its best."""
    from template.trial.curves import draw_curves

    lines = {f"swarm {label}": result.swarm for label, result in results.items()}
    lines["1 machine"] = min((result.solo for result in results.values()), key=lambda curve: curve.end)
    lines[f"DDP of {miners}"] = min((result.ddp for result in results.values()), key=lambda curve: curve.end)
    return draw_curves({name: curve.rounds for name, curve in lines.items()})


def trial(
    context: typer.Context,
    spec: Annotated[str, typer.Argument(help="A TOML file, or the name of a shipped run.")],
    data: DataOption = None,
    miners: Annotated[int, typer.Option(min=2, max=256, help="Stock miners, and machines under DDP.")] = 8,
    changes: Changes = None,
    out: Annotated[Path | None, typer.Option(help="A new SVG file for the curves; else trial-DATE.svg.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Play a spec's swarm in this process, beside one machine and DDP at equal time."""
    compute = settings_of(context, Compute)
    recipes = recipes_of(load_spec(spec), changes or [])
    out = out or Path(time.strftime("trial-%Y%m%d-%H%M%S.svg"))
    if out.exists() or not out.parent.is_dir():
        raise WaggleError(f"{out} is there already, or its folder is not. Name a new file with --out.")

    from template.data.corpus import find_data
    from template.data.dataset import Dataset
    from template.training.model import pin
    from template.trial.compare import Trial

    with tempfile.TemporaryDirectory() as scratch, showing_progress() as report:
        dataset = Dataset.open(find_data(next(iter(recipes.values())), data, Path(scratch, "data")))
        pinned = {label: pin(recipe, dataset) for label, recipe in recipes.items()}
        results = Trial(pinned, dataset, miners, compute, report).results()
    if as_json:
        found = [{"set": label, **asdict(result)} for label, result in results.items()]
        figures = {"version": 1, "miners": miners, "chart": str(out), "results": found}
        print(to_json(figures, inf_nan_mode="null").decode())
    else:
        _print(results, miners)
        console().print(f"The curves are in {out}.")
    write_atomically(out, _drawn(results, miners).encode())
