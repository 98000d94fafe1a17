"""What needs no chain: training on one machine, evaluating a checkpoint and exporting it."""
