"""The release of vLLM that runs here, for names and keys that cannot do without it."""

import re

import transformers
import vllm

# tests/connectors/vllm/test_releases.py runs these against each other.
TESTED = {"0.34.0", "0.35.0"}


def is_tested() -> bool:
    """Whether this is one of `TESTED`, as vLLM builds it for some device."""
    return re.sub(r"\+(cpu|xpu|cu\d+|rocm\d+)$", "", vllm.__version__) in TESTED


def release() -> str:
    """Names the code that computes the KV. transformers has the defaults, and many models' code."""
    return f"vLLM {vllm.__version__}, transformers {transformers.__version__}"
