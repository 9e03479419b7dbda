"""The first stage of `hybrid`: a wide search on a quick approximation of the cost model."""
