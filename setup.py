"""The ecosystem's usual entry point. The metadata is in pyproject.toml."""

from setuptools import setup

setup()
