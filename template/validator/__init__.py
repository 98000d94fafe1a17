"""What only a validator does: collecting and scoring updates, sealing, bringing in charters, and setting weights."""

__all__: list[str] = []  # private
