"""Measures a cluster, imports other tools' measurements, and calibrates predictions from runs."""
