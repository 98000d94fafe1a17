"""Peers over hivemind: identity, bindings, fetching blobs and the all-reduce."""

__all__: list[str] = []  # private
