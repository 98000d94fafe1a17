"""The one package that imports the bittensor SDK."""
