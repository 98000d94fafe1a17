"""Models, the inner loop, optimisers and ranks. Knows nothing of the chain or the swarm."""

__all__: list[str] = []  # private
