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


MEMBERS: dict[str, dict[str, dict[str, Any]]] = {
    "template.node.follower": {
        "Follower": {
            **{name: _of_the_head(name) for name in ("run", "seal", "state", "sealer", "calendar")},
            "free_learner": property(_free_learner, _set_free_learner),
            "proposed": None,  # it only saved a step, as `follow(proposal=...)` does now
        }
    },
    "template.incentive.verdicts": {"Finding": {"refuse": _refuse}},
}
