"""Waiting: for threads, for identical requests, and in the same way in sync and async code."""
