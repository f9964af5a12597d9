"""Work on files and samples, away from the request path."""
