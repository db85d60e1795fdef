"""Prefill a real model on one daemon, and decode on another from the KV that crossed."""

import argparse
import importlib.util

from kvd.errors import InvalidRequest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    if not importlib.util.find_spec("transformers"):
        raise InvalidRequest("the demo needs transformers; run `pip install transformers`")
    from kvd.bench.demo.story import tell

    return 0 if tell() else 1
