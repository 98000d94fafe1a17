"""The text of the files that `waggle plan` writes: a spec, and a subnet's min_compute.yml."""

import math
import os
import textwrap
import tomllib
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

import tomlkit

from template import __version__
from template.operator.cards import GB
from template.operator.fitting import Fitted
from template.operator.planning import Forecast
from template.report.logs import as_text
from template.spec import spec_file

WIDTH = 120
WRITTEN_BY = "# Written by: "
UNTUNED = "The learning rates were not chosen. Tune them again if the steps or the batch have changed much."
SOFTWARE_GB = 10  # most of it PyTorch
SPARE = 1.5  # what is recommended, over what is needed
CORES_A_GPU = 8

Table = dict[str, Any]


def _comment(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(text, WIDTH, initial_indent="# ", subsequent_indent=f"# {indent}", break_on_hyphens=False)


def _text(paragraphs: Iterable[list[str]]) -> str:
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines) + "\n"


def source_text(name: str) -> str:
    """That of a spec that `load_spec` has read."""
    return spec_file(name).read_text(encoding="utf-8-sig")


def _own_note(source: str) -> list[str]:
    """The comment at the head of a spec, less what an earlier plan wrote there."""
    head = takewhile(lambda line: line.startswith("#") or not line.strip(), source.split("\n"))
    paragraphs = "\n".join(head).strip().split("\n\n")
    return "\n\n".join(each for each in paragraphs if not each.startswith(WRITTEN_BY)).splitlines()


def _names(table: Table, prefix: str = "") -> Iterator[str]:
    """The dotted name of every key, and of every table."""
    for key, value in table.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from _names(value, f"{prefix}{key}.")


def _only(names: set[str], table: Table, prefix: str = "") -> Table:
    return {
        key: _only(names, value, f"{prefix}{key}.") if isinstance(value, dict) else value
        for key, value in table.items()
        if prefix + key in names
    }


def spec_text(fitted: Fitted, path: Path, command: str, source: str) -> str:
    """TOML that reads back as the spec from `path`. It has a default only if that was chosen, or is in `source`."""
    spec = fitted.spec
    chosen = [name for choice in fitted.choices for name in choice.values]
    names = {"version", *chosen, *(name.partition(".")[0] for name in chosen)}
    names |= {*_names(spec.model_dump(exclude_defaults=True)), *_names(tomllib.loads(source))}
    fields = _only(names, spec.model_dump(mode="json", exclude_none=True))
    for section in (fields["model"], fields.get("data", {})):
        if "path" in section:
            section["path"] = os.path.relpath(section["path"], path.parent.resolve())
    reasons = [line for choice in fitted.choices for line in _comment(f"- {choice}", indent="  ")]
    written = [WRITTEN_BY + as_text(command), *reasons, *_comment(UNTUNED)]
    return _text([written, _own_note(source), [tomlkit.dumps(fields).strip()]])


def _gb(size: float) -> int:
    return math.ceil(size / GB)


def _neuron(plan: Forecast, role: str) -> list[str]:
    needs = {"miner": plan.miner, "validator": plan.validator}[role]
    gpu = [f"      required: {str(plan.cards is not None).lower()}"]
    if plan.cards and plan.card_use:
        gpu += [f"      min_vram: {_gb(plan.card_use.least)} # GB", f"      recommended_vram: {_gb(plan.cards.memory)}"]
    return [
        f"  {role}:",
        "    cpu:",
        f"      min_cores: {plan.assumed.gpus}",
        f"      recommended_cores: {CORES_A_GPU * plan.assumed.gpus}",
        '      architecture: "x86_64"',
        "    gpu:",
        *gpu,
        "    memory:",
        f"      min_ram: {_gb(needs.memory)} # GB",
        f"      recommended_ram: {_gb(SPARE * needs.memory)}",
        "    storage:",
        f"      min_space: {_gb(needs.disk) + SOFTWARE_GB} # GB",
        f"      recommended_space: {_gb(SPARE * needs.disk) + SOFTWARE_GB}",
        "    os:",
        '      name: "Linux"',
    ]


def min_compute_text(plan: Forecast, command: str) -> str:
    """What that plan's nodes need, in the form that Bittensor's subnets publish."""
    assumed = plan.assumed
    reducing = min(assumed.up, assumed.down) * plan.phases["reduce"].load
    down = math.ceil(reducing)
    up = math.ceil(max(reducing, assumed.up * plan.phases["reveal"].load))
    remarks = (
        f"Worked out for `{plan.name}` with {assumed.miners} miners, and not measured on such a subnet. {plan.timing}",
        f"min_ figures are what the plan needs, with {SOFTWARE_GB} GB of disk for the software. "
        f"recommended_ figures are the planned cards and links, and {SPARE:g} times the memory and disk.",
        "A validator needs the recommended card and download to test as many updates as planned.",
        "Another spec needs other figures, and `waggle doctor` measures your machine against the subnet's own.",
        *(f"Warning: {warning}" for warning in plan.warnings),
    )
    network = [
        "network_spec:",
        "  bandwidth:",
        f"    download: {down} # Mbit/s, at which a miner keeps its deadlines",
        f"    upload: {up}",
        f"    recommended_download: {max(down, math.ceil(assumed.down))}",
        f"    recommended_upload: {max(up, math.ceil(assumed.up))}",
    ]
    head = [WRITTEN_BY + as_text(command), *(line for remark in remarks for line in _comment(remark))]
    neurons = ["compute_spec:", *_neuron(plan, "miner"), *_neuron(plan, "validator")]
    return _text([[*head, f'version: "{__version__}"'], neurons, network])
