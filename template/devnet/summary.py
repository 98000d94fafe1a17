"""What a finished devnet came to, read from its nodes' own logs and from the chain."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal

from pydantic import BaseModel, Field
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from template import consensus
from template.devnet.processes import Member
from template.devnet.worth import Worth
from template.metagraph import Metagraph
from template.report.journal import SCORES_FILE, read_events, read_receipts
from template.report.logs import as_text


class Summary(BaseModel):
    """How a devnet ended, as summary.json keeps it."""

    version: Literal[1, 2] = 2
    rounds: int
    loss_start: float | None
    loss_end: float | None
    state_hash: str | None  # None unless all nodes that finished the last round agree
    holders: int  # how many finished it
    split_rounds: list[int]  # rounds after which two nodes held different states
    repairs: int
    reduced: dict[int, int]  # UID to how many parts it averaged
    weights: dict[int, float]
    names: dict[int, str]
    reasons: dict[int, str]
    # Since version 2: what the chain's consensus made of all validators' weights, in one epoch.
    incentive: dict[int, float] = Field(default_factory=dict)
    emission: dict[int, float] = Field(default_factory=dict)  # in the subnet's token
    strategy: Worth | None = Field(None, exclude_if=lambda worth: worth is None)


def summarize(members: Sequence[Member], metagraph: Metagraph, weights: Mapping[int, Mapping[int, float]]) -> Summary:
    """The weights are those of the validator that got furthest; of equals, the best ranked."""
    events = {member.uid: read_events(member.dir, "round") for member in members}
    hashes = defaultdict(list)
    for event in (event for own in events.values() for event in own):
        hashes[event["round"]].append(event["state_hash"])
    last = max(hashes, default=0)
    ranked = [neuron.uid for neuron in consensus.validators(metagraph)]
    uid = max((uid for uid in ranked if uid in events), key=lambda uid: [e["round"] for e in events[uid][-1:]])
    scorer = next(member for member in members if member.uid == uid)
    losses = [event["loss"] for event in read_events(scorer.dir, "join")[:1] + events[uid]] or [None]
    miners = {member.uid: member.name for member in members if member.role == "miner"}
    receipts = read_receipts(scorer.dir) if (scorer.dir / SCORES_FILE).exists() else ()
    given = dict.fromkeys(miners, 0.0) | dict(weights.get(uid, {}))
    paid = [neuron for neuron in metagraph.neurons if neuron.uid in given or neuron.incentive]
    return Summary(
        rounds=last,
        loss_start=losses[0],
        loss_end=losses[-1],
        state_hash=hashes[last][0] if len(set(hashes[last])) == 1 else None,
        holders=len(hashes[last]),
        split_rounds=sorted(number for number, held in hashes.items() if len(set(held)) > 1),
        repairs=sum(event["repairs"] for own in events.values() for event in own),
        reduced={uid: parts for uid, own in events.items() if (parts := sum(len(event["reduced"]) for event in own))},
        weights=given,
        names={0: "owner"} | miners,
        reasons={0: "no miner has earned it, or the spec holds it back, so it is burned"}
        | {r.uid: f"{r.verdict}: {r.reason}" for r in receipts},
        incentive={neuron.uid: neuron.incentive for neuron in paid},
        emission={neuron.uid: neuron.emission for neuron in paid},
    )


def show(summary: Summary, console: Console) -> None:
    start, end = ("unknown" if loss is None else f"{loss:.4f}" for loss in (summary.loss_start, summary.loss_end))
    console.print(f"\nHeld-out loss: {start} at the start, {end} after {summary.rounds} rounds")
    reducers = ", ".join(f"UID {uid} averaged {parts} parts" for uid, parts in summary.reduced.items())
    console.print(f"All-reduce: {reducers or 'no miner reduced'}; {summary.repairs} repairs")
    if summary.split_rounds:
        console.print(f"Nodes held different states after rounds {summary.split_rounds}")
    if summary.state_hash:
        every = "" if summary.split_rounds else ", and held one hash in every round"
        console.print(f"All {summary.holders} nodes end on this state{every}:\n  {summary.state_hash}")
    console.print()
    console.print(_pay_table(summary))
    console.print()
    console.print(_reason_table(summary))
    if summary.strategy:
        console.print(f"\n{as_text(str(summary.strategy))}")


def _table(*columns: Column | str) -> Table:
    who = Column("UID", justify="right"), Column("name", no_wrap=True)
    return Table(*who, *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def _figure(value: float) -> str:
    return f"{value:.3f}" if value else "0"


def _pay_table(summary: Summary) -> Table:
    table = _table("incentive", "emission in an epoch")
    for uid, incentive in sorted(summary.incentive.items()):
        table.add_row(str(uid), summary.names.get(uid, "guest"), _figure(incentive), _figure(summary.emission[uid]))
    return table


def _reason_table(summary: Summary) -> Table:
    table = _table("weight", Column("reason", overflow="fold"))
    for uid, weight in sorted(summary.weights.items()):
        reason = Text(as_text(summary.reasons.get(uid, "it has no receipt")))
        table.add_row(str(uid), summary.names.get(uid, "guest"), _figure(weight), reason)
    return table
