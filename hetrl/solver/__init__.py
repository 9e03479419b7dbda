"""The plan space, and the solvers that search it. Start at `space.py`."""
