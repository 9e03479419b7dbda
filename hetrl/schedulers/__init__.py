"""A plan as a job for the scheduler of its cluster, which starts Ray, labels the nodes and applies it."""
