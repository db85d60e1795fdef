"""The gRPC service that workers and commands call."""
