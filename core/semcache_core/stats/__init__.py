"""What the cache did, and what it saved."""
