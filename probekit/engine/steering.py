"""Add a vector of its own to each rollout's hidden states while it is sampled."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from probekit.core.errors import InputError
from probekit.engine.architecture import site_paths
from probekit.engine.attention import Plan, StepPlan
from probekit.engine.backends.base import first_tensor
from probekit.engine.driver import Program, T, drive, steps
from probekit.engine.loading import Model
from probekit.engine.network import Network, Pass
from probekit.engine.sampler import Sampler
from probekit.engine.shared import SharedSession

Pushes = Float[np.ndarray, "rollout d_model"]


def run_pushed(
    model: Model,
    prompts: Sequence[Sequence[int]],
    programs: Sequence[tuple[int, Program[T]]],
    pushes: Pushes,
    *,
    site: tuple[str, int],
    tokens: int,
    capacity: int,
    sampler: Sampler,
) -> list[T]:
    """Run (prompt number, program) pairs in one batch, pushing each one's first ``tokens``.

    The push is added to the output of ``site``: a kind of module, and its block's number.
    """
    if model.path.name != "shared":
        raise InputError(f"Steering needs the fast path, and {model.path.reason}.")
    network = model.network
    [_, path] = site_paths(network.model, site[0], [site[1]])
    session = _PushedSession(network, capacity, torch.as_tensor(pushes), tokens)
    module = network.model.get_submodule(path)
    with network.running(session.attention), module.register_forward_hook(session.push):
        _, logits = session.prefill(prompts, [()] * len(prompts), "last")
        return drive([steps(session, programs, logits, sampler, lambda: None, prompts=prompts)])


class _PushedSession(SharedSession):
    def __init__(self, network: Network, capacity: int, pushes: Tensor, tokens: int) -> None:
        super().__init__(network, capacity, logits=True)
        self._pushes, self._tokens = pushes, tokens
        self._added: Tensor | None = None

    def push(self, _: nn.Module, __: Any, output: Any) -> Any:
        if self._added is None:
            return None
        hidden = first_tensor(output)
        hidden = hidden + self._added.to(hidden)
        return hidden if isinstance(output, Tensor) else (hidden, *output[1:])

    def _forward(
        self, plan: Plan, tokens: list[int], positions: np.ndarray, keep: list[int], ends: list[int]
    ) -> Pass:
        self._added = None
        if isinstance(plan, StepPlan):
            step = plan.step
            whole = np.array([self._lengths[self._in_slot[slot]] for slot in step.slot])
            # A later turn that rewrites the prompt's end no longer holds the steered tokens.
            steered = torch.from_numpy((step.at < self._tokens) & (step.before == whole))
            vectors = self._pushes[step.rollout]
            self._added = torch.where(steered[:, None], vectors, 0)
        return super()._forward(plan, tokens, positions, keep, ends)
