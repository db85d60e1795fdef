"""The ways in which a worker's bytes reach the pool: shared, CUDA and staged."""
