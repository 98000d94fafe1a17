"""Screening, signals, standings and weights. No network and no clock."""
