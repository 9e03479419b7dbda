"""The page's tests, which share one browser and one service."""
