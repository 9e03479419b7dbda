"""Processes that do the slow work, so that it can neither stall the server nor take it down."""
