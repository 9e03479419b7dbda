"""The nodes of a running Ray. verl's environment loads this too, so it needs no package but Ray."""
