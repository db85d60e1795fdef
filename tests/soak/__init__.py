"""Daemons and workers under random kills, pauses and restarts: `make soak`."""
