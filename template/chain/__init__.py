"""The one package that imports the bittensor SDK."""

__all__: list[str] = []  # private
