"""Other nodes. `cluster` is what the daemon calls, and puts the rest together.

`reader` makes sources of other nodes, `server` serves their pulls, `nixl` moves the bytes, and
`directory` finds who has a prefix. The other modules are what both ends of a pull need.
"""
