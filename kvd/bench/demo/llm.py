"""The model and the prompt, through transformers. Nothing here knows of the daemon."""

import inspect
import random
import time
from typing import Any, NamedTuple

import torch
import transformers

from kvd.errors import Unavailable

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NEW_TOKENS = 24

_GOODS = ("salt", "timber", "wool", "copper", "tea", "barley", "glass", "rope", "figs", "coal")
_WINDS = ("calm", "light", "fresh", "strong", "rising", "falling")


class Answer(NamedTuple):
    tokens: list[int]
    text: str
    first_token_seconds: float


class Llm:
    def __init__(self) -> None:
        transformers.logging.set_verbosity_error()
        try:
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(NAME)
            self.model: Any = transformers.AutoModelForCausalLM.from_pretrained(
                NAME, dtype=torch.float32
            )
        except OSError as error:
            raise Unavailable(
                f"cannot load {NAME} ({error}); check the network, or point HF_HOME at a copy"
            ) from None

    def prompt(self, days: int) -> list[int]:
        """A harbour's log, of about 22 tokens a day, and a question about its first line."""
        rng = random.Random(0)
        log = ["The name of the harbour's lighthouse is Old Amber."] + [
            f"Day {day}: the wind was {rng.choice(_WINDS)}, and a ship brought "
            f"{rng.randint(10, 99)} tons of {rng.choice(_GOODS)}."
            for day in range(1, days + 1)
        ]
        question = "\n".join([*log, "", "What is the name of the lighthouse?"])
        chat = self.tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
        )
        return self.tokenizer(chat).input_ids

    @torch.inference_mode()
    def prefill(self, tokens: list[int]) -> torch.Tensor:
        """The KV of the tokens, as [layer, plane, head, token, dim]."""
        cache: Any = transformers.DynamicCache()
        self._next_token(tokens, cache)
        return torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers])

    @torch.inference_mode()
    def answer(self, tokens: list[int], started: float, kv: torch.Tensor | None = None) -> Answer:
        """Decode greedily after `tokens`, which follow those whose `kv` is given."""
        cache = transformers.DynamicCache()
        for number, layer in enumerate(() if kv is None else kv):
            cache.update(layer[:1], layer[1:], number)
        output: list[int] = []
        first = 0.0
        while len(output) < _NEW_TOKENS and self.tokenizer.eos_token_id not in output:
            output.append(self._next_token(output[-1:] or tokens, cache))
            first = first or time.perf_counter() - started
        return Answer(output, self.tokenizer.decode(output, skip_special_tokens=True), first)

    def _next_token(self, tokens: list[int], cache: Any) -> int:
        renamed = "cache" in inspect.signature(self.model.forward).parameters  # in transformers 5
        options = {"cache" if renamed else "past_key_values": cache, "logits_to_keep": 1}
        return int(self.model(torch.tensor([tokens]), **options).logits.argmax())
