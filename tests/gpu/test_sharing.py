"""Both IPC paths, on a real GPU."""

from tests.copy.cuda.test_sharing import *  # noqa: F403
