"""Phrases that several commands and pages share."""

import math

from template.protocol import Charter

DAY = 86_400  # seconds
UNITS = {"days": DAY, "h": 3600, "min": 60}


def duration(seconds: float) -> str:
    """A length of time, in the largest unit of which there are at least two."""
    unit, length = next(((unit, length) for unit, length in UNITS.items() if seconds >= 2 * length), ("s", 1))
    count = seconds / length
    return f"{count:,.0f} {unit}" if count >= 10 else f"{count:.2g} {unit}"


def counted(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"


def amount(value: float) -> str:
    """Of a token, to about four figures."""
    return f"{value:,.{min(6, max(0, 3 - math.floor(math.log10(value))))}f}" if value > 0 else "0"


def delay_notice(delay: int, shown: int | None = None) -> str:
    """Say when receipts are public. `shown` is the newest public round, if that is the one being shown."""
    newest = "" if shown is None else f"Round {shown} is the newest that is public. "
    least = f", and for at least {delay} round{'s' * (delay > 1)}" if delay else ""
    return (
        f"{newest}Receipts are private until the chain has revealed the weights that they led to{least}. "
        "A miner has its own at once: name its folder to see them."
    )


def ended(charter: Charter) -> str:
    return f"The owner has ended the run {charter.spec.name}. No miner has a share until the owner starts another."
