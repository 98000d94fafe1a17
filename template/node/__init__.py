"""What every node does: starting and stopping, following seals, catching up, and retention."""

__all__: list[str] = []  # private
