"""Other nodes: tickets, the NIXL agent, pulls and the directory."""
