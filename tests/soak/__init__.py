"""Daemons and workers under random kills, pauses, restarts and disk faults: `make soak`."""
