"""A whole subnet on loopback, and the cheats that test it."""

__all__: list[str] = []  # private
