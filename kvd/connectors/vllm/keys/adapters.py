"""What the scheduler's half knows of adapters. All of it comes from each `ModelWatcher`."""

from collections import Counter
from typing import Any

from kvd.connectors.vllm.messages import ModelEvent


class AdapterNames:
    """Asks the workers for the hash of each request's adapter, and keeps it while it holds."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._asks: dict[str, Any] = {}  # for the next step
        self.replacements: Counter[str | int] = Counter()  # how often each name or id gave way
        self._answers: dict[str, dict[int, ModelEvent]] = {}  # by request and rank
        self._names: dict[int, str | None] = {}  # the last that each id had
        self._loaded: set[int] = set()  # on every rank, so its name holds whatever its files do

    def ask(self, request_id: str, lora: Any) -> None:
        if lora.lora_int_id not in self._loaded:
            self._asks[request_id] = lora
            self._answers[request_id] = {}

    def asks(self) -> dict[str, Any]:
        """The adapters that the next step must have named, by request. Each is given once."""
        asks, self._asks = self._asks, {}
        return asks

    def answered(self, request_id: str) -> bool:
        return request_id not in self._answers or len(self._answers[request_id]) == self._ranks

    def take(self, request_id: str, lora: Any) -> str | None:
        """The adapter's name, if all ranks gave the same. The request asks no longer."""
        self._asks.pop(request_id, None)
        if (answers := self._answers.pop(request_id, None)) is None:
            return self._names.get(lora.lora_int_id) if lora.lora_int_id in self._loaded else None
        if len(answers) < self._ranks:
            return None
        names = {answer.name for answer in answers.values()}
        name = names.pop() if len(names) == 1 else None
        lasts = all(answer.lasts for answer in answers.values())
        if name or lasts:
            self._names[lora.lora_int_id] = name
        if lasts:
            self._loaded.add(lora.lora_int_id)
        return name

    def update(self, event: ModelEvent) -> None:
        if event.kind == "named":
            if (answers := self._answers.get(event.request_id)) is not None:
                answers[event.rank] = event
            return
        self._loaded.discard(event.subject)
        changed = event.kind == "changed"
        self.replacements[event.subject] += changed
        if changed and (name := self._names.pop(event.subject, None)):
            self.replacements[name] += 1
        for answers in self._answers.values():
            if (answer := answers.get(event.rank)) and answer.subject == event.subject:
                name = None if changed else answer.name
                answers[event.rank] = answer._replace(name=name, lasts=False)
