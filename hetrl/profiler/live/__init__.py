"""Measures a running cluster. Nothing here needs Ray, and only the probes need PyTorch."""
