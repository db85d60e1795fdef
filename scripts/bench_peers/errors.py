class BenchFailed(Exception):
    """Its message names the cause, and the cure where there is one."""
