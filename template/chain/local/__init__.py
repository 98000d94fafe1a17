"""A chain on loopback, behind the SDK's own `Substrate` seam."""

__all__: list[str] = []  # private
