"""A pull: what is missing, which source has it, reserve, commit."""
