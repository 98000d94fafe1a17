"""What this machine's device is, and what it does fast."""

from contextlib import AbstractContextManager
from functools import cache

import psutil
import torch

from template.errors import WaggleError

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def pick_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    usable = ["cpu", *(["cuda"] * torch.cuda.is_available()), *(f"cuda:{n}" for n in range(torch.cuda.device_count()))]
    if name not in usable:
        raise WaggleError(f"This machine has no device {name!r}. Set --neuron.device to one of: {', '.join(usable)}.")
    return torch.device(name)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return "the CPU" if device.type == "cpu" else str(device)


@cache
def fast_precisions(device: torch.device) -> tuple[str, ...]:
    """The 16-bit formats for which it has matrix units, the better for training first."""
    if device.type != "cuda":
        return ()
    generation, _ = torch.cuda.get_device_capability(device)
    return ("bf16", "fp16") if generation >= 8 else ("fp16",) if generation == 7 else ()


def computing_in(precision: str, device: torch.device) -> AbstractContextManager[object]:
    """Matrix products take that precision within the block. Weights, norms and sums stay fp32."""
    return torch.autocast(device.type, PRECISIONS[precision], enabled=precision != "fp32")


def free_memory(device: torch.device) -> int:
    """Bytes that this process may still take. Of the host's it claims a quarter, since others live there too."""
    if device.type == "cpu":
        return int(psutil.virtual_memory().available) // 4
    if device.type == "cuda":
        torch.cuda.empty_cache()
    return int(torch.get_device_module(device).mem_get_info(device)[0])


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)
