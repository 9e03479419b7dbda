"""Plans as verl launches, and launches as plans. `pinning` runs inside verl, so this imports nothing."""

VERSION = "0.9.1"
