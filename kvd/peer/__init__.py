"""Other nodes: tickets and pulls, on top of the transport and the directory."""
