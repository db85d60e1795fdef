"""Tells watchers when blocks become whole in a tier, and when they leave it."""
