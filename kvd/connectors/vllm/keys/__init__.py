"""A request's keys, and the adapters, media and weight updates that they cover."""
