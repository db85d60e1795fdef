"""The source's side of a pull: the peer port, and a session and an offer for each reader."""
