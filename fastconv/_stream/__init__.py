"""Arrays that are read or written a piece at a time."""
