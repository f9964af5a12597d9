"""Learning from traffic which matches fit an error budget."""
