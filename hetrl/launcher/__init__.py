"""Runs a plan on Ray. Start at `entrypoint.py`, and `driver.py` for the training loop."""
