"""Peers over hivemind: identity, bindings, fetching blobs and the all-reduce."""
