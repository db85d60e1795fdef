"""The host: memory limits, mappings, libcuda, systemd and compiled code."""
