"""A disk that fills, for this process alone."""

import resource
from contextlib import contextmanager


@contextmanager
def no_room_beyond(size):
    """The kernel writes a file up to `size` bytes, and refuses the rest."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
