"""Ask vLLM or llama.cpp to continue token ids, and get token ids back."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from probekit.core.errors import InputError, ProbekitError
from probekit.core.records import Json
from probekit.engine.sampler import Sampler
from probekit.sampling.remote import RemoteChat


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]
    text: str
    log_probabilities: list[float]
    """Empty unless asked for. llama.cpp leaves out tokens that end inside a character."""


class Completions(RemoteChat):
    def complete(
        self,
        prompt: Sequence[int],
        most: int,
        sampler: Sampler,
        seed: int,
        stop_ids: frozenset[int] = frozenset(),
        *,
        scored: bool = False,
    ) -> Completion:
        # Both servers apply cuts of their own, or the model's, unless a request turns them off.
        request: Json = {"model": self.model, "prompt": list(prompt), "seed": seed}
        request |= {"temperature": sampler.temperature, "min_p": sampler.min_p or 0.0}
        request |= {"top_p": sampler.top_p or 1.0, "top_k": sampler.top_k or 0}
        penalty = sampler.repetition_penalty or 1.0
        try:
            if self._is_llama_cpp:
                request |= {"repeat_penalty": penalty, "repeat_last_n": len(prompt) + most}
                completion, read, written = self._llama_cpp(request, most, scored)
            else:
                request["repetition_penalty"] = penalty
                completion, read, written = self._vllm(request, most, stop_ids, scored)
        except (LookupError, TypeError):
            raise InputError(
                f"{self} replied without token ids. Use llama.cpp, or a server that takes "
                "return_token_ids, such as vLLM."
            ) from None
        if read != len(prompt) or written != len(completion.token_ids) or not written:
            raise ProbekitError(
                f"{self} read {read} tokens of a prompt of {len(prompt)}, and gave the ids of "
                f"{len(completion.token_ids)} of the {written} that it wrote. Check that its "
                "context holds the prompt, and that it adds no token of its own."
            )
        return completion

    @cached_property
    def _is_llama_cpp(self) -> bool:
        with self._explained():
            return any(model.owned_by == "llamacpp" for model in self._client.models.list())

    def _vllm(
        self, request: Json, most: int, stop_ids: frozenset[int], scored: bool
    ) -> tuple[Completion, int, int]:
        request |= {"max_tokens": most, "return_token_ids": True}
        request |= {"stop_token_ids": sorted(stop_ids), "logprobs": 1 if scored else None}
        body = self._send(f"{self.url}/completions", request)
        choice, usage = body["choices"][0], body["usage"]
        values = choice["logprobs"]["token_logprobs"] if scored else []
        completion = Completion(list(choice["token_ids"]), choice["text"], list(values))
        return completion, usage["prompt_tokens"], usage["completion_tokens"]

    def _llama_cpp(self, request: Json, most: int, scored: bool) -> tuple[Completion, int, int]:
        """Its OpenAI-style endpoint drops the ids of partial characters, so its own is used."""
        request |= {"n_predict": most, "return_tokens": True, "n_probs": int(scored)}
        request |= {"presence_penalty": 0.0, "frequency_penalty": 0.0}
        request["samplers"] = ["penalties", "temperature", "top_k", "top_p", "min_p"]  # our order
        body = self._send(f"{self.url.removesuffix('/v1')}/completion", request)
        values = [entry["logprob"] for entry in body.get("completion_probabilities", ())]
        completion = Completion(list(body["tokens"]), body["content"], values)
        return completion, body["tokens_evaluated"], body["tokens_predicted"]

    def _send(self, url: str, request: Json) -> Any:
        with self._explained():
            return self._client.post(url, cast_to=object, body=request)
