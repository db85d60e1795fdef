"""Keeps blocks that were dropped from coming back from other nodes.

`clears` carries a clear to every node, by `stamps` that the directory spreads and `files` keep.
`removed_keys` remembers what this node alone has removed. `screen` holds offers against both.
"""
