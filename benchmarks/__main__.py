"""`python -m benchmarks NAME --json`. Progress goes to standard error; the last line of output is the result."""

import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from benchmarks import bars
from template.cli.common import DataOption, JsonOption, RoundsOption, RunOption, print_figures
from template.process import refusals, run_until_stopped
from template.spec import load_spec

BASELINES = Path(__file__).parent / "baselines.json"

Values = Annotated[int, typer.Option(min=1 << 20, help="In an update.")]
Repeats = Annotated[int, typer.Option(min=1, help="Of each timing.")]
Keep = Annotated[Path | None, typer.Option(help="A new folder in which to keep the devnet.")]
Check = Annotated[bool, typer.Option("--check", help="Fail on a missed bar, as well as on a wrong answer.")]

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, no_args_is_help=True)


def conclude(figures: Mapping[str, Any] | None, standard: bars.Standard, as_json: bool, check: bool) -> None:
    """Print the figures, and exit with 1 if they fail. With none, the run was stopped."""
    if figures is None:
        raise typer.Exit(130)
    failures = standard.failures(figures, check=check)
    for failure in failures:
        print(failure, file=sys.stderr)
    print_figures(figures, as_json)
    if failures:
        raise typer.Exit(1)


@app.callback()
def benchmarks() -> None:
    """Measure Waggle. docs/benchmarks.md gives each method."""


@app.command()
def convergence(
    run: RunOption = "demo",
    data: DataOption = None,
    rounds: RoundsOption = None,
    seed: Annotated[list[int] | None, typer.Option(min=0, help="Repeat for each seed; 1 and 2 if unset.")] = None,
    miners: Annotated[int, typer.Option(min=2)] = 8,
    codec: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Repeat for each; the spec's if unset.")
    ] = None,
    mixed: Annotated[bool, typer.Option("--mixed", help="Miners that differ eightfold in batch.")] = False,
    thin: Annotated[bool, typer.Option("--thin", help="Four times the steps, on 1/500 of DDP's traffic.")] = False,
    clock: Annotated[bool, typer.Option("--clock", help="The sync takes 9 of each 16 steps' time.")] = False,
    tries: Annotated[int | None, typer.Option(min=1, help="The most runs that tune each baseline.")] = None,
    cache: Annotated[Path, typer.Option(help="A file in which the baselines' runs are kept.")] = BASELINES,
    as_json: JsonOption = False,
    check: Check = False,
) -> None:
    """A swarm against one miner alone, and against exact DDP on the same tokens."""
    from benchmarks.convergence import LONG_SYNC, compare
    from template.trial.clock import Clock

    spec = load_spec(run)
    spec = spec.changed(rounds=rounds or spec.rounds)
    codecs = [name.lower() for name in codec or []]
    case: dict[str, Any] = {"clock": LONG_SYNC if clock else Clock(), "mixed": mixed, "thin": thin}
    figures = compare(spec, data, seed or [1, 2], miners, codecs, cache=cache, tries=tries, **case)
    conclude(figures, bars.for_convergence(spec.name, miners, clock=clock, mixed=mixed, thin=thin), as_json, check)


@app.command()
def cheats(
    run: RunOption = "demo",
    data: DataOption = None,
    late: Annotated[bool, typer.Option("--late", help="Start where the spec's run ends.")] = False,
    long: Annotated[bool, typer.Option("--long", help="With the long rounds of convergence --thin.")] = False,
    search: Annotated[bool, typer.Option("--search", help="Look for the best-paid way to mine instead.")] = False,
    only_sizes: Annotated[bool, typer.Option("--sizes", help="Only the pay of miners of unlike sizes.")] = False,
    rounds: Annotated[
        int | None, typer.Option(min=4, help="Rounds to score; 12 if unset, or 8 for LoRA and --long.")
    ] = None,
    seed: Annotated[list[int] | None, typer.Option(min=0, help="Repeat for each; those in the docs if unset.")] = None,
    as_json: JsonOption = False,
    check: Check = False,
    blend: Annotated[bool, typer.Option("--blend", help="On a blend of two unlike sets, in place of --data.")] = False,
) -> None:
    """What each cheat earns beside honest miners."""
    from benchmarks import fair_pay
    from benchmarks.cheats import compare
    from benchmarks.contests import unlike_blend
    from benchmarks.convergence import THIN_LENGTH, with_long_rounds

    spec = load_spec(run)
    lora = bool(spec.model.lora)
    spec = with_long_rounds(spec.changed(rounds=spec.rounds * THIN_LENGTH)) if long else spec
    brief = lora or long  # as each round is dear
    seeds = seed or ([11, 12, 13, 14] if search else [7, 8] if brief else [5, 6, 7, 8])
    rounds = rounds or (8 if brief else 12)
    sizes = not (brief or blend)
    with tempfile.TemporaryDirectory() as scratch:
        data = unlike_blend(Path(scratch)) if blend else data
        if search:
            conclude(fair_pay.search(spec, data, seeds, rounds, late), bars.SEARCH, as_json, check)
            return
        if only_sizes:
            conclude(fair_pay.sizes_alone(spec, data, seeds, rounds, late), bars.SIZES, as_json, check)
            return
        figures = compare(spec, data, seeds, rounds, late, sizes=sizes)
    conclude(figures, bars.for_cheats(lora=lora, sizes=sizes, blend=blend), as_json, check)


@app.command()
def crowd(seed: Annotated[int, typer.Option(min=0)] = 106, as_json: JsonOption = False, check: Check = False) -> None:
    """Pay among 250 miners and five validators, on drawn evidence: agreement, newcomers, absence and faking."""
    from benchmarks.crowd import measure

    conclude(measure(seed), bars.CROWD, as_json, check)


@app.command()
def chaos(
    seed: Annotated[int, typer.Option(min=0)] = 1,
    rounds: Annotated[int, typer.Option(min=1, help="Rounds with faults, and three times the bursts.")] = 24,
    simulated: Annotated[bool, typer.Option("--simulated", help="In one process, with a simulated clock.")] = False,
    faults: Annotated[int, typer.Option(min=1, help="To simulate, at least.")] = 5000,
    without: Annotated[
        Literal["recovery", "founding", "passing-on"] | None, typer.Option(help="Simulate with that mend taken out.")
    ] = None,
    dir: Annotated[Path | None, typer.Option(help="A new folder in which to keep the devnets, or the logs.")] = None,
    as_json: JsonOption = False,
    check: Check = False,
) -> None:
    """A subnet under kills, power cuts, full disks, a failing chain, moving stake and new charters."""
    if simulated or without:
        from benchmarks.chaos import simulated as simulation

        conclude(simulation.survive(seed, faults, dir, without), bars.SIMULATED_CHAOS, as_json, check)
        return
    from benchmarks.chaos import survive

    with tempfile.TemporaryDirectory() as scratch:
        figures = run_until_stopped(survive((dir or Path(scratch)).resolve(), seed, rounds))
    conclude(figures, bars.CHAOS, as_json, check)


@app.command()
def capacity(
    limit: Annotated[Literal["device", "link"] | None, typer.Option(help="Only that case; both if unset.")] = None,
    dir: Keep = None,
    as_json: JsonOption = False,
    check: Check = False,
) -> None:
    """A real validator with up to 255 miners, at 0.5, 2 and 8 times what its device or its link can take."""
    from benchmarks.capacity import TAKES, measure

    with tempfile.TemporaryDirectory() as scratch:
        figures = run_until_stopped(measure((dir or Path(scratch)).resolve(), [limit] if limit else list(TAKES)))
    conclude(figures, bars.CAPACITY, as_json, check)


@app.command()
def prepare(
    megabytes: Annotated[int, typer.Option(min=1, help="Of JSONL in the large input.")] = 1000,
    tokenizer: Annotated[str, typer.Option(help="A model on the Hub, or a folder.")] = "openai-community/gpt2",
    as_json: JsonOption = False,
    check: Check = False,
) -> None:
    """`waggle data prepare` against datatrove and the bare tokenizer, and opening an index of 20 trillion tokens."""
    from benchmarks.prepare import measure

    with tempfile.TemporaryDirectory() as scratch:
        figures = measure(Path(scratch), megabytes, tokenizer)
    conclude(figures, bars.PREPARE, as_json, check)


@app.command()
def dashboard(
    rounds: Annotated[int, typer.Option(min=1)] = 10_000,
    miners: Annotated[int, typer.Option(min=2, max=4096)] = 256,
    as_json: JsonOption = False,
    check: Check = False,
) -> None:
    """The dashboard's pages after a long run, for 50 visitors at once."""
    from benchmarks.dashboard import measure

    with tempfile.TemporaryDirectory() as scratch:
        figures = measure(Path(scratch), miners, rounds)
    conclude(figures, bars.DASHBOARD, as_json, check)


@app.command()
def plan(dir: Keep = None, as_json: JsonOption = False, check: Check = False) -> None:
    """What `waggle plan` says of a steady devnet, over what that devnet then does."""
    from benchmarks.plan import measure

    with tempfile.TemporaryDirectory() as scratch:
        figures = run_until_stopped(measure((dir or Path(scratch, "devnet")).resolve()))
    conclude(figures, bars.PLAN, as_json, check)


@app.command()
def allreduce(
    values: Values = 25_000_000, repeats: Repeats = 5, as_json: JsonOption = False, check: Check = False
) -> None:
    """Four miners and a validator against hivemind's averager: CPU time, bytes, slow links and a killed peer."""
    from benchmarks.allreduce import against_hivemind

    figures = run_until_stopped(against_hivemind(values, repeats))
    conclude(figures, bars.ALLREDUCE, as_json, check)


@app.command()
def scale(values: Values = 25_000_000, repeats: Repeats = 3, as_json: JsonOption = False, check: Check = False) -> None:
    """The exchange with 4 to 32 miners, and with ten times the values."""
    from benchmarks.allreduce import at_scale

    figures = run_until_stopped(at_scale(values, repeats))
    conclude(figures, bars.SCALE, as_json, check)


@app.command()
def inner(repeats: Repeats = 2, as_json: JsonOption = False, check: Check = False) -> None:
    """The training loop against transformers' Trainer."""
    from benchmarks.inner import against_trainer

    figures = run_until_stopped(against_trainer(repeats))
    conclude(figures, bars.INNER, as_json, check)


@app.command()
def utilisation(
    rounds: Annotated[int, typer.Option(min=1)] = 5, dir: Keep = None, as_json: JsonOption = False, check: Check = False
) -> None:
    """The share of its time that a miner trains, on slow links."""
    from benchmarks.utilisation import measure

    with tempfile.TemporaryDirectory() as scratch:
        figures = run_until_stopped(measure((dir or Path(scratch)).resolve(), rounds))
    conclude(figures, bars.UTILISATION, as_json, check)


@app.command()
def logs(
    miners: Annotated[int, typer.Option(min=1, max=4096)] = 256,
    rounds: Annotated[int, typer.Option(min=10)] = 10_000,
    dir: Annotated[Path | None, typer.Option(help="A new folder in which to keep the logs.")] = None,
    as_json: JsonOption = False,
    check: Check = False,
) -> None:
    """A long run's logs: their size, a validator's rounds and start, and the commands that read them."""
    from benchmarks.logs import measure

    with tempfile.TemporaryDirectory() as scratch:
        figures = run_until_stopped(measure((dir or Path(scratch)).resolve(), miners, rounds))
    conclude(figures, bars.LOGS, as_json, check)


@app.command()
def gpu(
    device: str = "cuda",
    peak_tflops: Annotated[float | None, typer.Option(min=1, help="The card's dense bf16 peak, if unknown.")] = None,
    toy: Annotated[bool, typer.Option("--toy", help="A size that only shows that it runs.")] = False,
    dry: Annotated[bool, typer.Option("--dry", help="Count bytes at full size, on fake tensors.")] = False,
    only: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Just this stage; repeat for more.")] = None,
    stage_seconds: Annotated[float | None, typer.Option(min=1, help="For each; 240, or 900 on a CPU.")] = None,
    as_json: JsonOption = False,
    check: Check = False,
) -> None:
    """A billion weights on a GPU, or 45M on a CPU: training, the step, screening, LoRA and whole rounds."""
    if dry:
        from benchmarks import dry as dry_run

        conclude(dry_run.measure(), bars.DRY, as_json, check)
        return
    from benchmarks.gpu import Setup, measure

    seconds = stage_seconds or (900 if device == "cpu" else 240)
    figures = measure(Setup(device, toy, peak_tflops), [name.lower() for name in only or []], seconds)
    conclude(figures, bars.for_gpu(figures, whole=not only), as_json, check)


if __name__ == "__main__":
    with refusals():
        app(prog_name="python -m benchmarks")
