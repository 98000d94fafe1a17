"""Blobs and checkpoints on disk."""

__all__: list[str] = []  # private
