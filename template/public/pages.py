"""The dashboard's pages, drawn from a status and from the database."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from template.protocol import RoundFigures
from template.public import wording
from template.public.database import Scores, SubnetDatabase
from template.public.lookout import Lookout
from template.public.status import MinerStatus, SubnetStatus, speeds
from template.report import explain
from template.report.charts import Chart
from template.report.page import page_environment
from template.report.wording import amount, counted, delay_notice, duration

MOST_TASK_CHARTS = 12
SHOWN_SCORES = 20
_PAGES = page_environment("template.public", "pages")
_PAGES.globals.update(wording=wording, counted=counted, delay_notice=delay_notice)
_PAGES.filters.update(
    amount=amount, duration=duration, utc=lambda seconds: time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds))
)


@dataclass(frozen=True)
class View:
    """What every page of one look shares."""

    status: SubnetStatus | None
    stale_after: float  # seconds

    @classmethod
    def of(cls, lookout: Lookout) -> Self:
        return cls(lookout.status, lookout.stale_after)


def task_scores(scores: Scores) -> dict[str, float]:
    """A state's scores, by task and metric."""
    return {f"{task}: {name}": value for task, own in scores.tasks.items() for name, value in own.items()}


def run_charts(rounds: Sequence[RoundFigures], scores: Sequence[Scores]) -> list[Chart]:
    losses = {"loss": {each.round: each.loss for each in rounds if each.loss is not None}}
    rates = {"tokens": {each.round: round(each.tokens / took, 1) for each, took in speeds(rounds)}}
    merged = {"updates": {each.round: each.merged for each in rounds}}
    charts = [
        Chart("Held-out loss", "In nats a token. Unknown rounds are gaps.", losses, from_zero=False),
        Chart("Tokens a second", "In the updates that were merged.", rates),
        Chart("Updates merged", "How many miners' work went into each round's step.", merged),
    ]
    by_round = {each.round: task_scores(each) for each in scores}
    for name in list(task_scores(scores[-1]))[:MOST_TASK_CHARTS] if scores else ():
        line = {number: own[name] for number, own in by_round.items() if name in own}
        charts.append(Chart(name, "As `waggle watch` measured it.", {"score": line}, from_zero=False, stride=None))
    return list(filter(None, charts))


def overview(view: View, lookout: Lookout) -> str:
    has_run = view.status is not None and view.status.run is not None
    rounds = lookout.rounds if has_run else []
    scores = lookout.database.scores((view.status and view.status.run) or "")
    return _PAGES.get_template("overview.html").render(
        vars(view),
        root="",
        data=lookout.data,
        unknown_rounds=rounds[-1].round - len(rounds) + (rounds[0].round == 0) if rounds else 0,
        charts=run_charts(rounds, scores),
        scores=[(each, task_scores(each)) for each in reversed(scores[-SHOWN_SCORES:])],
    )


def miner_page(view: View, miner: MinerStatus, database: SubnetDatabase) -> str:
    assert view.status is not None
    seat = (view.status.run or "", miner.uid, miner.registered_at)
    receipts = database.receipts(*seat)
    recent = [] if view.status.ended else explain.recent_receipts(reversed(receipts))
    weights = Chart("Weight", "Its share of the pay after each round.", {"weight": database.weights(*seat)})
    return _PAGES.get_template("miner.html").render(
        vars(view),
        root="../",
        miner=miner,
        reasons=recent and explain.reasons(recent, view.status.spec),
        advice=recent and " ".join(explain.advice(recent, view.status.spec)),
        charts=list(filter(None, [weights])),
        receipts=receipts[::-1],
    )


def missing(view: View, root: str, words: str) -> str:
    return _PAGES.get_template("missing.html").render(vars(view), root=root, words=words)
