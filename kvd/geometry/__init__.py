"""Models, shards, regions, layouts and plans. Pure: no I/O."""
