"""Plans, jobs and runs, in one SQLite database."""
