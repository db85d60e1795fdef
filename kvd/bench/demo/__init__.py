"""A real model decodes from KV that went through two daemons."""
