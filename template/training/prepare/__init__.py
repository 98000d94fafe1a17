"""Turning a user's files into shuffled token shards."""
