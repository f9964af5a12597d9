"""Decides what may be reused, and what may be stored."""
