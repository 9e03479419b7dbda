"""Cluster specs from what other tools printed: drivers, schedulers and tests of the network."""
