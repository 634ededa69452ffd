"""Searches for settings: what to try next, running the trials, and the answer."""
