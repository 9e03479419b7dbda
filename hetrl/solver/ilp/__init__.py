"""The exact solver. `programme.py` states its programme, and `solver.py` solves it."""
