"""Tools that play no round: the doctor, the audit, the owner's commands, and enquiries of a live subnet."""

__all__: list[str] = []  # private
