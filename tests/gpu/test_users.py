"""A second user, on a real GPU."""

from tests.copy.cuda.test_users import *  # noqa: F403
