"""Telling whoever asks a live subnet that its receipts are delayed."""


def delay_notice(delay: int, shown: int | None = None) -> str:
    """`shown` is the newest public round, if that is the one being shown."""
    rounds = "1 round" if delay == 1 else f"{delay} rounds"
    newest = "" if shown is None else f", so round {shown} is the newest that is public"
    return (
        f"This run delays its receipts by {rounds}{newest}. A miner has its own at once: name its folder to see them."
    )
