"""Decides whether two wordings ask the same thing."""
