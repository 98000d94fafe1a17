"""All that keeps programs written against 0.1.0 working. Live code uses none of it.

`places.py` lists what has moved, and `importing.py` serves it at the old place. The other files hold what has no
counterpart any more.
"""

__all__: list[str] = []  # private
