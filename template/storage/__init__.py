"""Blobs and checkpoints on disk."""
