"""The web page, and the private routes that only it asks."""
