"""The routes of vLLM's default pages, on a real GPU."""

from tests.copy.cuda.test_vllm_pages import *  # noqa: F403
