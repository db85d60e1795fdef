"""Moves bytes from this pool to another with NIXL. It knows nothing of keys or tickets."""
