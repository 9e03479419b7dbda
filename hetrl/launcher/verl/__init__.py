"""Runs a plan on verl. Start at `runner.py`."""
