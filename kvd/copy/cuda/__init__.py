"""Runs plans between a CUDA device and the pool."""
