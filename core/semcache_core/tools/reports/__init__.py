"""Results as text, for a terminal, and as one HTML page, for a browser or a notebook."""
