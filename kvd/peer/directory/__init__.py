"""Which nodes hold which blocks, as hints in Valkey or Redis."""
