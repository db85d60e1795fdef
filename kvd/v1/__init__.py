"""Generated from proto/kvd/v1 by `make stubs`."""
