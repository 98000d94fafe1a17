"""The inside of Waggle. It is private: programs use `import waggle`."""

from template.switching import settle_a_killed_upgrade

__all__: list[str] = []
__version__ = "0.3.0"

settle_a_killed_upgrade()
