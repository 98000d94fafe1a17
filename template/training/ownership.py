"""The one owner of a node's learner."""

import threading

from template.protocol import DataIndex
from template.settings import Compute
from template.spec import Spec
from template.training.leader import make_learner
from template.training.learner import Learner


class LearnerOwner:
    """Builds a node's learner and replaces it, on every rank. So a device never holds two models."""

    def __init__(self, compute: Compute, halt: threading.Event) -> None:
        self._compute = compute
        self._halt = halt
        self._learner: Learner | None = None

    def replace(self, spec: Spec, data: DataIndex) -> Learner:
        """The last learner can train and measure no more."""
        if self._learner is not None:
            self._learner.release()
            self._learner = None
        self._learner = make_learner(spec, data, self._compute, self._halt)
        return self._learner

    def holds(self, learner: Learner) -> bool:
        """Whether that one can still train and measure."""
        return learner is self._learner

    def preview(self, spec: Spec, data: DataIndex) -> Learner:
        """A spec's model on this rank's CPU, for its size and first weights. The node's learner stays as it is."""
        return Learner(spec, data, self._compute.model_copy(update={"device": "cpu", "compile": False}))
