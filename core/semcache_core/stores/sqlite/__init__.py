"""The embedded store: SQLite holds the truth, and NumPy a copy of the vectors to scan."""
