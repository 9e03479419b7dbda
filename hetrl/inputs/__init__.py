"""The user's data and reward function, for either engine. verl loads these, so they need only what it has."""
