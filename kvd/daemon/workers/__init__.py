"""Attached workers: their memory, and the puts and gets on it."""
