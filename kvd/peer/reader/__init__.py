"""The reader's side of a pull: other nodes as sources, the connections to them, and their health.

A ticket for a lease on this node is a source too, which only makes the pull wait.
"""
