"""What the scheduler's half knows of adapters. All of it comes from the workers' `Watch`."""

from collections import Counter
from typing import Any

from kvd.connectors.vllm.messages import News


class Adapters:
    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self.questions: dict[str, Any] = {}  # for the next step
        self.replacements: Counter[str] = Counter()  # how often each name gave way to another
        self._answers: dict[str, dict[int, News]] = {}  # by request and rank
        self._names: dict[int, str | None] = {}  # the last that each id had
        self._loaded: set[int] = set()  # on every rank, so its name holds whatever its files do

    def ask(self, request_id: str, lora: Any) -> None:
        if lora.lora_int_id not in self._loaded:
            self.questions[request_id] = lora
            self._answers[request_id] = {}

    def answered(self, request_id: str) -> bool:
        return request_id not in self._answers or len(self._answers[request_id]) == self._ranks

    def take(self, request_id: str, lora: Any) -> str | None:
        """Ends a question. Returns the adapter's name, if all ranks gave the same."""
        self.questions.pop(request_id, None)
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

    def hear(self, news: News) -> None:
        if news.event == "named":
            if (answers := self._answers.get(news.request_id)) is not None:
                answers[news.rank] = news
            return
        self._loaded.discard(news.subject)
        changed = news.event == "changed"
        if changed and (name := self._names.pop(news.subject, None)):
            self.replacements[name] += 1
        for answers in self._answers.values():
            if (answer := answers.get(news.rank)) and answer.subject == news.subject:
                name = None if changed else answer.name
                answers[news.rank] = answer._replace(name=name, lasts=False)
