"""What is known of a request under way, and what is kept of it in a store."""
