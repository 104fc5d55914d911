"""Change a model's hidden states as it runs: patching, steering, and the logit lens."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from probekit.core.errors import InputError
from probekit.engine.architecture import site_paths
from probekit.engine.attention import DecodeBatch
from probekit.engine.backends import first_tensor
from probekit.engine.loading import Model
from probekit.engine.network import Network, Output
from probekit.engine.paths import PLAIN
from probekit.engine.programs import Program, T
from probekit.engine.sampler import Sampler
from probekit.engine.scheduler import Job, Scheduler, run_jobs
from probekit.engine.shared import SharedSession

EMBEDDING = -1
"""Stands for the token embedding among the numbers of the blocks."""
Recorded = Mapping[int, Float[Tensor, "1 token d_model"]]
"""A prompt's hidden states at the output of each block."""


def _editing(
    network: Network, site: str, layer: int, edit: Callable[[Tensor], Tensor]
) -> RemovableHandle:
    """A context in which ``edit`` replaces the hidden states that one module puts out."""

    def hook(_module: Any, _inputs: Any, output: Any) -> Any:
        hidden = edit(first_tensor(output))
        return hidden if isinstance(output, Tensor) else (hidden, *output[1:])

    path = site_paths(network.model, site, [] if layer == EMBEDDING else [layer])[-1]
    handle: RemovableHandle = network.model.get_submodule(path).register_forward_hook(hook)
    return handle


def record(model: Model, prompt: Sequence[int], program: Program[T]) -> tuple[Recorded, T]:
    """Run a program, and keep its prompt's hidden states at the embedding and every block."""
    recorded: dict[int, Tensor] = {}

    def keep(layer: int, hidden: Tensor) -> Tensor:
        recorded.setdefault(layer, hidden[:, : len(prompt)].clone())
        return hidden

    return recorded, _run_edited(model, prompt, program, keep)


def run_patched(
    model: Model, prompt: Sequence[int], program: Program[T], source: Recorded, tokens: slice
) -> T:
    """Run a program on a prompt whose ``tokens`` take the source's states, at its layers."""

    def patch(layer: int, hidden: Tensor) -> Tensor:
        if layer in source:
            hidden = hidden.clone()
            hidden[:, tokens] = source[layer][:, tokens]
        return hidden

    return _run_edited(model, prompt, program, patch)


def _run_edited(
    model: Model, prompt: Sequence[int], program: Program[T], edit: Callable[[int, Tensor], Tensor]
) -> T:
    # The plain path reads a prompt whole, so a token's place in a pass is its place in the prompt.
    cached = model.path.name != "uncached"
    plain = replace(model, path=PLAIN) if cached else model
    edited: set[int] = set()

    def in_prompt(layer: int, hidden: Tensor) -> Tensor:
        if cached and layer in edited:  # Later passes find the prompt in the cache.
            return hidden
        edited.add(layer)
        return edit(layer, hidden)

    with ExitStack() as hooks:
        for layer in range(EMBEDDING, model.network.config.num_hidden_layers):
            hooks.enter_context(_editing(model.network, "block", layer, partial(in_prompt, layer)))
        _, [result] = run_jobs(plain, [Job(prompt, (), [program])], 1, sampler=Sampler())
    return result


def run_steered(
    model: Model,
    jobs: Sequence[Job[T]],
    vectors: Float[np.ndarray, "rollout d_model"],
    *,
    site: tuple[str, int],
    tokens: int,
    sampler: Sampler,
) -> list[T]:
    """Run the jobs in one batch, and add its vector to each rollout's first ``tokens``.

    ``site`` is the kind of module whose output is changed, and its block's number.
    """
    if model.path.name != "shared":
        raise InputError(f"Steering needs the fast path, and {model.path.reason}.")
    network, capacity = model.network, max(job.capacity for job in jobs)
    session = _SteeredSession(network, capacity, torch.as_tensor(vectors), tokens)
    with network.running(session.attention), _editing(network, *site, session.steer):
        _, logits = session.prefill([job.prompt for job in jobs], [()] * len(jobs), "last")
        return Scheduler(session, jobs, sampler).run(logits, len(vectors))


class _SteeredSession(SharedSession):
    def __init__(self, network: Network, capacity: int, vectors: Tensor, tokens: int) -> None:
        super().__init__(network, capacity, logits=True)
        self._vectors, self._tokens = vectors, tokens
        self._added: Tensor | None = None

    def steer(self, hidden: Tensor) -> Tensor:
        return hidden if self._added is None else hidden + self._added.to(hidden)

    def _decode(self, batch: DecodeBatch, keep: list[int], logits: list[int]) -> Output:
        # A later turn that rewrites the prompt's end no longer holds the steered tokens.
        follows_prompt = batch.before == np.array(self._lengths)[batch.prompt]
        steered = torch.from_numpy((batch.at < self._tokens) & follows_prompt)
        self._added = torch.where(steered[:, None], self._vectors[batch.rollout], 0)
        return super()._decode(batch, keep, logits)


def direction_logits(
    network: Network, directions: Float[np.ndarray, "direction d_model"]
) -> Float[np.ndarray, "direction vocabulary"]:
    """The next token's logits for each direction, scaled to a root mean square of 1.

    A direction takes the place of the last block's output, so the model applies its own final norm
    and head, whatever their kind. Half the difference from the opposite direction's logits is free
    of their biases.
    """
    scaled = directions / np.sqrt(np.square(directions).mean(axis=1, keepdims=True))
    both = torch.as_tensor(np.concatenate([scaled, -scaled]))[:, None]
    ids = torch.zeros((len(both), 1), dtype=torch.long, device=network.device)
    last = network.config.num_hidden_layers - 1
    with network.running(), _editing(network, "block", last, both.to):
        output = network.model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
    toward, away = np.split(output.logits[:, 0].float().cpu().numpy(), 2)
    return np.asarray((toward - away) / 2)
