"""A neuron's readable log."""

import logging
import os
import platform
from importlib.metadata import version
from logging.handlers import RotatingFileHandler
from pathlib import Path

import psutil

from template import __version__

LOG_FILE = "neuron.log"
DAEMON_STOPPING = "use of closed network connection"  # its "error" when pm2 or Ctrl-C signals it with the neuron


def as_text(text: str) -> str:
    """Spell out line breaks, escape codes and the like, so that a peer's words cannot act on a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def describe_machine() -> str:
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "bittensor", "hivemind"))
    machine = f"{platform.platform()}, {os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB"
    return f"Waggle {__version__} on Python {platform.python_version()}, {libraries}; {machine}"


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return as_text(super().formatMessage(record))


def start_logging(folder: Path, *, debug: bool = False, trace: bool = False) -> None:
    """Log to standard error and to a rotating file in `folder`."""
    file = RotatingFileHandler(folder / LOG_FILE, maxBytes=20 << 20, backupCount=5, encoding="utf-8")
    handlers: list[logging.Handler] = [logging.StreamHandler(), file]
    for handler in handlers:
        handler.setFormatter(_Formatter("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(level=logging.WARNING, handlers=handlers, force=True)
    for name in ("template", "neurons"):
        logging.getLogger(name).setLevel(logging.DEBUG if debug or trace else logging.INFO)
    hivemind = logging.getLogger("hivemind")
    hivemind.handlers = []
    hivemind.propagate = True
    hivemind.setLevel(logging.DEBUG if trace else logging.ERROR)
    logging.getLogger("hivemind.p2p.p2p_daemon").addFilter(lambda record: DAEMON_STOPPING not in str(record.msg))
