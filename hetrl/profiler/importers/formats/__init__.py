"""One parser for each tool. Each finds its own part of a file, and skips the rest."""
