"""Real daemons with a disk, as their users see them."""
