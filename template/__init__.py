"""Waggle: a Bittensor subnet on which strangers train one language model together."""

__version__ = "0.2.0"
