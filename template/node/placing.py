"""Sharing a node's device out between training and the run's state."""

import logging

from template.averaging.exactness import checked_workspace
from template.averaging.parts import Layout
from template.averaging.state import BYTES_PER_VALUE
from template.protocol import DataIndex
from template.settings import Compute
from template.training.devices import device_name
from template.training.learner import Learner
from template.training.tuning import tune

log = logging.getLogger(__name__)


def settle_in(learner: Learner, data: DataIndex, compute: Compute) -> Layout:
    """Tune the learner, and return a layout that averages and steps on its device if that has room for two states."""
    codecs = learner.spec.codec
    has_room = tune(learner, data, compute, reserve=2 * BYTES_PER_VALUE * learner.size)
    layout = Layout(codecs, learner.size, checked_workspace(codecs, learner.device) if has_room else None)
    lacking = "" if has_room or learner.device.type == "cpu" else " (the device has no room for two states)"
    log.info("Averages and outer steps: on %s%s", device_name(layout.workspace.device), lacking)
    return layout
