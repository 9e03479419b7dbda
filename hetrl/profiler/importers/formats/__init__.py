"""One parser for each tool. Each finds its own part of a printout, and passes over the rest."""
