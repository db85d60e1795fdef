"""Serves other nodes' pulls."""
