"""Moves bytes from this pool to another with NIXL. It knows nothing of keys or tickets.

Start at `agents`. An agent has lanes, and each lane is a thread with one NIXL agent.
"""
