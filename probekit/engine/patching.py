"""Give some of a prompt's tokens the hidden states that they have in another prompt."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from probekit.engine.architecture import site_paths
from probekit.engine.backends.base import first_tensor
from probekit.engine.batches import Job, run_jobs
from probekit.engine.driver import Program, T
from probekit.engine.loading import Model
from probekit.engine.paths import Path
from probekit.engine.sampler import Sampler

EMBEDDING = -1
"""Stands for the token embedding among the numbers of the blocks."""
Recorded = Mapping[int, Tensor]
"""A prompt's hidden states, [1, token, d_model], at the output of each block."""


def record(model: Model, prompt: Sequence[int], program: Program[T]) -> tuple[Recorded, T]:
    """Run a program, and keep its prompt's hidden states at the embedding and every block."""
    recorded: dict[int, Tensor] = {}

    def keep(layer: int, hidden: Tensor) -> Tensor:
        recorded.setdefault(layer, hidden[:, : len(prompt)].clone())
        return hidden

    return recorded, _run(model, prompt, program, keep)


def run_patched(
    model: Model, prompt: Sequence[int], program: Program[T], source: Recorded, tokens: slice
) -> T:
    """Run a program on a prompt whose ``tokens`` take the source's states, at its layers."""

    def patch(layer: int, hidden: Tensor) -> Tensor:
        if layer in source:
            hidden = hidden.clone()
            hidden[:, tokens] = source[layer][:, tokens]
        return hidden

    return _run(model, prompt, program, patch)


def _run(
    model: Model, prompt: Sequence[int], program: Program[T], edit: Callable[[int, Tensor], Tensor]
) -> T:
    # The plain path reads a prompt whole, so a token's place in a pass is its place in the prompt.
    cached = model.path.name != "uncached"
    plain = replace(model, path=Path("plain")) if cached else model
    seen: set[int] = set()

    def hook(layer: int, _: nn.Module, __: Any, output: Any) -> Any:
        if cached and layer in seen:  # Later passes find the prompt in the cache.
            return None
        seen.add(layer)
        hidden = edit(layer, first_tensor(output))
        return hidden if isinstance(output, Tensor) else (hidden, *output[1:])

    network = model.network.model
    paths = site_paths(network, "block", list(range(model.network.config.num_hidden_layers)))
    with ExitStack() as hooks:
        for layer, path in enumerate(paths, EMBEDDING):
            module = network.get_submodule(path)
            hooks.enter_context(module.register_forward_hook(partial(hook, layer)))
        _, [result] = run_jobs(plain, [Job(prompt, (), [program])], 1, sampler=Sampler())
    return result
