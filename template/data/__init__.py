"""Training data: preparing it, its shards and index, and drawing rows. Nothing here imports a model."""

__all__: list[str] = []  # private
