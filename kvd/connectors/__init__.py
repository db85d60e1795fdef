"""Engine adapters, built on the public client."""
