"""Turning a user's files into shuffled token shards."""

__all__: list[str] = []  # private
