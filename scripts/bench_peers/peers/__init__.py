"""Programs that run in .venv-peers, where kvd is not installed."""
