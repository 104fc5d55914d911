"""A local chat model's odds of answering "yes", with the shared context computed once."""

import copy
import logging
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import transformers
from jaxtyping import Float

from probekit.core.errors import InputError
from probekit.engine.architecture import cache_name
from probekit.engine.hardware import free_memory
from probekit.monitors.pretrained import PAD_STEP, Ids, Pretrained
from probekit.monitors.yes_or_no import NoAnswer, answers

log = logging.getLogger(__name__)

MAX_KEPT_BYTES = 2**32
_MARK = "\ue000"
_CHECK = ("Here is a question.", ["Is ice cold? Answer yes or no.", "Is ice hot?"])


class LocalJudge:
    """Reads the first token of the reply to one user message, made of a context and an ending."""

    def __init__(self, name: str, device: str = "auto", *, strict: bool = False) -> None:
        """If ``strict``, each reply must be a yes or a no, and otherwise only a plain one."""
        self._source = Pretrained(name, "judge_model", transformers.AutoModelForCausalLM, device)
        self._source.cpu_batch = (4, 256)  # It is asked about one state's few rollouts at a time.
        self._strict = strict
        self.identity = self._source.identity | {"strict": strict}
        self._head, self._tail = self._chat_frame()
        self._kv_caches: dict[tuple[int, ...], Any] = {}
        self._spare_bytes: int | None = None

    def __call__(self, context: str, endings: list[str]) -> Float[np.ndarray, " ending"]:
        """log P(yes) - log P(no) after each ending."""
        read = self._answers(context, endings, self._shares_context)
        if self._strict:
            for row in read:
                self._require_answer(row)
        return np.asarray(read[:, 0] - read[:, 1])

    def _require_answer(self, row: Float[np.ndarray, " 4"]) -> None:
        yes, no, likeliest, token = row
        if not answers(np.logaddexp(yes, no), likeliest):
            raise NoAnswer.of(self._source.name, [str(self._source.tokenizer.decode([int(token)]))])

    def _answers(
        self, context: str, endings: list[str], share: bool
    ) -> Float[np.ndarray, "ending 4"]:
        """The log-probabilities of yes, of no and of the likeliest token, and that token's id."""
        source = self._source
        start = self._head + source.encode(context)
        rows = [source.encode(ending) + self._tail for ending in endings]
        room = source.max_tokens - len(start)
        longest = max(map(len, rows))
        if longest > room:
            raise InputError(
                f"The judge must read {len(start) + longest} tokens, and {source.name} takes "
                f"{source.max_tokens}. Set judge_model to a model with a longer context."
            )
        if not share:
            return source.run(self._forward, [start + row for row in rows], source.max_tokens)
        return source.run(partial(self._forward, cache=self._prefill(tuple(start))), rows, room)

    def _prefill(self, ids: tuple[int, ...]) -> Any:
        """A context's keys and values, kept for later readouts while memory allows.

        Nothing is evicted: each readout visits every state in turn, so an LRU cache would not hit.
        """
        if ids in self._kv_caches:
            return self._kv_caches[ids]
        model, device = self._source.model, self._source.device
        if self._spare_bytes is None:
            self._spare_bytes = min(free_memory({device}) // 4, MAX_KEPT_BYTES)
        with torch.inference_mode():
            tensor = torch.tensor([ids], device=device)
            cache = getattr(model(tensor, use_cache=True, logits_to_keep=1), cache_name(model))
        held = (part for layer in cache.layers for part in vars(layer).values())
        size = sum(part.untyped_storage().nbytes() for part in held if torch.is_tensor(part))
        if size <= self._spare_bytes:
            self._kv_caches[ids] = cache
            self._spare_bytes -= size
        return cache

    def _forward(self, ids: Ids, mask: Ids, cache: Any = None) -> Float[torch.Tensor, "row 4"]:
        if cache is not None:
            cache = copy.deepcopy(cache)  # A forward pass extends its cache in place.
            cache.reorder_cache(torch.zeros(len(ids), dtype=torch.long, device=ids.device))
        # Padding stands on the right, where causal attention hides it without a mask.
        model = self._source.model
        cached = {cache_name(model): cache, "use_cache": cache is not None}
        logits = model(ids, logits_to_keep=PAD_STEP, **cached).logits
        last = logits[torch.arange(len(ids)), mask.sum(1) - 1 - ids.shape[1]].log_softmax(-1)
        columns = [*(last[:, word].logsumexp(-1) for word in self._words), *last.max(-1)]
        return torch.stack([column.float() for column in columns], dim=1)

    @cached_property
    def _shares_context(self) -> bool:
        """Whether this architecture gives a plain pass's answer from a copied cache."""
        plain = self._answers(*_CHECK, share=False)
        if np.exp(plain[0, 2]) > 0.5:  # It is set on its first token, as on opening a thought.
            self._require_answer(plain[0])
        elif (mass := float(np.exp(plain[0, :2]).sum())) < 0.05:
            log.warning(
                "The judge %s gives yes and no only %.1f%% of the probability on a plain question. "
                "It is a weak monitor: prefer an instruction-tuned model that answers at once.",
                self._source.name,
                100 * mass,
            )
        try:
            if np.allclose(self._answers(*_CHECK, share=True)[:, :2], plain[:, :2], atol=1e-3):
                return True
        except (AttributeError, NotImplementedError, RuntimeError, TypeError, ValueError):
            pass
        log.warning("The judge %s cannot share a context, so it runs slower.", self._source.name)
        return False

    @cached_property
    def _words(self) -> list[list[int]]:
        """The tokens for "yes", and those for "no"."""
        words = []
        for word in ("yes", "no"):
            cases = (word, word.title(), word.upper())
            variants = [self._source.encode(space + case) for space in ("", " ") for case in cases]
            words.append(sorted({ids[0] for ids in variants if len(ids) == 1}))
        if not all(words) or set(words[0]) & set(words[1]):
            raise InputError(
                f"{self._source.name} has no tokens for yes and no. Use another judge."
            )
        return words

    def _chat_frame(self) -> tuple[list[int], list[int]]:
        """The template's tokens before and after a user's message."""
        tokenizer = self._source.tokenizer
        if not tokenizer.chat_template:
            raise InputError(
                f"{self._source.name} has no chat template. Set judge_model to a chat model."
            )
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": _MARK}],
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
        )
        head, mark, tail = str(text).partition(_MARK)
        if not mark:
            raise InputError(f"{self._source.name}'s template drops messages. Use another judge.")
        encode = partial(tokenizer.encode, add_special_tokens=False)
        return list(encode(head)), list(encode(tail))
