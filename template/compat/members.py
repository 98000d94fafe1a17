"""Members that live classes had in 0.1.0, by module and class."""

from dataclasses import replace
from typing import Any


def _of_the_head(name: str) -> property:
    def write(follower: Any, value: Any) -> None:
        follower.head = replace(follower.head, **{name: value})

    return property(lambda follower: getattr(follower.head, name), write)


def _free_learner(follower: Any) -> Any:
    return follower._learner_users[-1] if follower._learner_users else None


def _set_free_learner(follower: Any, stop: Any) -> None:
    follower._learner_users = [stop] if stop else []


def _refuse(self: Any, verdict: Any, reason: str) -> None:
    self.verdict = verdict
    self.reason = reason


def _in_turn(uids: list[int], places: int, number: int) -> set[int]:
    return {uids[(number * places + place) % len(uids)] for place in range(min(places, len(uids)))}


def _places(self: Any, candidates: Any, cap: int, number: int) -> set[int]:
    """Turns that anyone can foresee. Validators use `screening_order`."""
    proven = sorted(miner.uid for miner in candidates if self.of(miner).proven)
    rest = sorted({miner.uid for miner in candidates}.difference(proven))
    if cap == 1:
        return _in_turn(proven + rest, 1, number)
    chosen = _in_turn(proven, cap - min(len(rest), max(1, cap // 4)), number)
    return chosen | _in_turn(rest, cap - len(chosen), number)


def _screening(self: Any, spec: Any, updates: int) -> Any:
    rows = spec.scoring
    return self.row_loss * ((3 + 2 * updates) * rows.fresh_rows + 2 * updates * rows.own_rows + rows.validation_rows)


MEMBERS: dict[str, dict[str, dict[str, Any]]] = {
    "template.node.follower": {
        "Follower": {
            **{name: _of_the_head(name) for name in ("run", "seal", "state", "sealer", "calendar")},
            "free_learner": property(_free_learner, _set_free_learner),
            "proposed": None,  # it only saved a step, as `follow(proposal=...)` does now
        }
    },
    "template.incentive.standings": {"Standings": {"places": _places}},
    "template.operator.requirements": {"Pace": {"screening": _screening}},
    "template.incentive.verdicts": {"Finding": {"refuse": _refuse}},
}
