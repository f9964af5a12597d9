"""One request from end to end. Start at request_path.py."""
