"""Runs a plan on Ray. Start at `run.py`."""
