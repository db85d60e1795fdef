"""Runs plans on host memory."""
