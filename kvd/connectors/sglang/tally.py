"""Tells the daemon and SGLang's metrics what kvd did for this engine."""

from threading import Event
from typing import Any

from prometheus_client import Gauge

import kvd
from kvd.connectors.common.description import describe
from kvd.connectors.common.leases import LeaseAnswer
from kvd.connectors.common.name_parts import NameParts
from kvd.connectors.common.outcomes import missed, outcomes
from kvd.connectors.common.reporter import Reporter
from kvd.connectors.sglang.prefix import Prefix
from kvd.connectors.sglang.settings import Settings
from kvd.protocol.hits import Explanation


class Tally:
    """It does nothing until `report` is called, as on a node's leader."""

    def __init__(self, model: kvd.Model) -> None:
        self._model = model
        self._reporter: Reporter | None = None
        self._counts = False

    def report(
        self, settings: Settings, args: Any, name: NameParts, rank: int, counts: bool
    ) -> None:
        """Of a scheduler's leaders, only one `counts`."""
        title = str(args.served_model_name or args.model_path)
        gauge, is_made = self._gauge(title, rank) if args.enable_metrics else None, Event()

        def show() -> None:
            is_made.wait()
            if gauge and self._reporter:
                gauge.set(bool(self._reporter.up))

        self._counts, words = counts, describe(title, name, self._model)
        self._reporter = Reporter(settings.socket, settings.timeout, self._model, words, show)
        is_made.set()

    def bypassed(self, req: Any) -> None:
        size = self._model.block_tokens
        if self._reporter and self._counts:
            tokens = len(req.full_untruncated_fill_ids) // size * size - req.cached_tokens
            self._reporter.add(missed("bypassed", tokens))

    def answered(self, prefix: Prefix, own: LeaseAnswer | None, loaded: int, failed: bool) -> None:
        """`own` is this node's answer. The load, if there was one, ended at token `loaded`."""
        if not (self._reporter and self._counts and own):
            return
        answers = [own]
        if (own.blocks or 0) > prefix.stored:  # another node has less
            tiers = own.explanation.tiers if own.explanation else b""
            answers.append(LeaseAnswer(0, prefix.stored, explanation=Explanation(tiers, 0, "")))
        size, local, asked = self._model.block_tokens, prefix.local, prefix.usable
        hit = min(loaded, asked)
        self._reporter.add(
            outcomes(answers, size, local=local, hit=hit, asked=asked, failed=failed)
        )

    def close(self) -> None:
        if self._reporter:
            self._reporter.close()

    def _gauge(self, title: str, rank: int) -> Gauge:
        meaning = "Whether the kvd daemon on this rank's node answers."
        labels = {"model_name": title, "rank": str(rank)}
        gauge = Gauge("sglang:kvd_daemon_up", meaning, list(labels), multiprocess_mode="mostrecent")
        return gauge.labels(**labels)
