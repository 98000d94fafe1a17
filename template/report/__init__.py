"""Logs, events and score logs."""
