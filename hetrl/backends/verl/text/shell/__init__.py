"""As much of bash as launch scripts use, followed on paper: no command is ever started."""
