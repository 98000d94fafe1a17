"""Logs, events and score logs."""

__all__: list[str] = []  # private
