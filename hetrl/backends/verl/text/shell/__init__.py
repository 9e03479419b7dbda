"""An interpreter for as much of bash as launch scripts use. It never starts a command."""
