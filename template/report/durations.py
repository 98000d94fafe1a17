"""Lengths of time, for people."""

UNITS = {"days": 86_400, "h": 3600, "min": 60}


def duration(seconds: float) -> str:
    """In the largest unit of which there are at least two."""
    unit, length = next(((unit, length) for unit, length in UNITS.items() if seconds >= 2 * length), ("s", 1))
    count = seconds / length
    return f"{count:,.0f} {unit}" if count >= 10 else f"{count:.2g} {unit}"
