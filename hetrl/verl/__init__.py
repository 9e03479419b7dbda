"""What runs inside verl. Launches name these modules, so they stay here, and need no other package."""

VERSION = "0.9.1"
