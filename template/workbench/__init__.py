"""What needs no chain: training on one machine, evaluating a checkpoint and exporting it."""

__all__: list[str] = []  # private
