"""Models, data, the inner loop and evaluation. Knows nothing of the chain or the swarm."""
