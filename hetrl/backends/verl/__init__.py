"""verl as an engine: its launches are read, checked, planned and written here."""
