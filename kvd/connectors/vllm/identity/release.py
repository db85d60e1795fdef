"""The release of vLLM that runs here, for names and keys that cannot do without it."""

import re

import transformers
import vllm

from kvd.connectors.common.logs import log

# tests/connectors/vllm/test_releases.py runs these against each other.
TESTED = {"0.34.0", "0.35.0"}


def is_tested() -> bool:
    """Whether this is one of `TESTED`, as vLLM builds it for some device."""
    return re.sub(r"\+(cpu|xpu|cu\d+|rocm\d+)$", "", vllm.__version__) in TESTED


def warn_if_unsupported() -> None:
    """Logs a release from before 0.33 that kvd's guards were not written for."""
    found = re.match(r"0\.(\d+)\.\d", vllm.__version__)  # a build without tags is 0.1.devN
    if found and (minor := int(found[1])) < 33 and minor != 28:
        log.warning(
            "kvd does not support vLLM %s: it may miss a setting or a cache of that release that "
            "changes the KV, and then give wrong answers. Upgrade vLLM to 0.35.",
            vllm.__version__,
        )


def release() -> str:
    """Names the code that computes the KV. transformers has the defaults, and many models' code."""
    return f"vLLM {vllm.__version__}, transformers {transformers.__version__}"
