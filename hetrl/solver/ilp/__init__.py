"""The exact solver: mixed-integer programmes that place the tasks, and bound every other placement."""
