"""From the text of a launch to its settings. Nothing here runs any of it."""
