"""Work in hand as one file: tensors with a label, and a checksum of both. It is replaced in one step."""

import logging
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Generic, TypeVar

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from template.errors import BadMessage, first_line
from template.files import replacing
from template.protocol import Message

PROGRESS_FOLDER = "progress"
log = logging.getLogger(__name__)
L = TypeVar("L", bound=Message)


def _checksum(label: str, tensors: Mapping[str, Tensor]) -> str:
    total = zlib.crc32(label.encode())
    for name, values in sorted(tensors.items()):
        total = zlib.crc32(f"{name} {values.dtype} {list(values.shape)}".encode(), total)
        total = zlib.crc32(values.reshape(-1).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


class Parcel(Generic[L]):
    """The file of that `name` in a neuron's `folder`. It only ever saves time, so no failure is more than a warning."""

    def __init__(self, folder: Path, name: str, label: type[L]) -> None:
        self.path = folder / PROGRESS_FOLDER / f"{name}.safetensors"
        self._label = label

    def write(self, label: L, tensors: Mapping[str, Tensor]) -> bool:
        """Whether it worked. If not, the last one is intact."""
        text = label.encode().decode()
        plain = {name: values.detach().contiguous() for name, values in tensors.items()}
        try:
            for leftover in self.path.parent.glob(".tmp*"):  # of safetensors, after a kill
                leftover.unlink()
            with replacing(self.path, 0o600) as scratch:
                safetensors.torch.save_file(plain, scratch, {"waggle": text, "crc32": _checksum(text, plain)})
        except (OSError, RuntimeError, safetensors.SafetensorError) as error:
            said = "Could not write %s: %s. A restart would lose that work. Check the disk's free space."
            log.warning(said, self.path, first_line(error))
            return False
        return True

    def label(self) -> L | None:
        """It reads no tensor, and so cannot vouch for them."""
        with self._reading(), safetensors.safe_open(self.path, "pt") as file:
            return self._label.decode((file.metadata() or {}).get("waggle", "").encode())
        return None

    def tensors(self) -> dict[str, Tensor] | None:
        with self._reading(), safetensors.safe_open(self.path, "pt") as file:
            header = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - it is no dict
            if _checksum(header.get("waggle", ""), tensors) != header.get("crc32"):
                raise BadMessage("its checksum is wrong")
            return tensors
        return None

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass
        except (OSError, BadMessage, safetensors.SafetensorError) as error:
            log.warning("%s cannot be read, so its work is done again: %s", self.path, first_line(error))
            self.remove()

    def remove(self) -> None:
        with suppress(OSError):
            self.path.unlink()
