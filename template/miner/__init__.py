"""What only a miner does: training against the deadline, and packing and serving its update."""

__all__: list[str] = []  # private
