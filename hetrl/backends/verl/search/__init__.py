"""The search of what verl can run: nodes for each pool, and then the best launch on them."""
