"""Other nodes, as sources of a pull."""
