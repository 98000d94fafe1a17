"""The inside of Waggle. It is private: programs use `import waggle`. Only what 0.1.0 had here is kept for them."""

from template.compat import importing

__all__: list[str] = []
__version__ = "0.2.0"

importing.install()
