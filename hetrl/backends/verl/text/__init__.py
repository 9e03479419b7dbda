"""Parses a verl launch, a list of overrides or a shell script, without running any of it."""
