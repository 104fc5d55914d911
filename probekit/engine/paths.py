"""Choose the fastest path that reproduces a plain forward pass on this very model."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from probekit.core.errors import InputError
from probekit.engine.architecture import shared_windows
from probekit.engine.hardware import is_out_of_memory
from probekit.engine.network import Network
from probekit.engine.plain import PlainSession
from probekit.engine.programs import Request
from probekit.engine.quantization import is_quantized
from probekit.engine.recurrent import forgets_state
from probekit.engine.shared import SharedSession

# The trial: two prompts that begin alike; then steps that grow, step back, and lose a rollout.
_PROMPTS = ([11, 12, 13, 14, 15, 16, 17], [11, 12, 13, 21, 22])
_PROMPT_OF = (0, 0, 1)
_STEPS = (
    {0: [31], 1: [32], 2: [33, 34, 35]},
    {1: [32, 41, 42], 2: [33, 43]},
    {1: [32, 41, 42, 44]},
)


@dataclass(frozen=True)
class EnginePath:
    """How a model is run: with our shared KV cache, with its own cache, or with none."""

    name: Literal["shared", "plain", "uncached"]
    reason: str = ""
    """Why the shared path cannot run."""
    token_bytes: int = 0
    """The size of one token in the shared cache, as the trial found it."""
    rollout_bytes: int = 0
    """The size of a rollout's recurrent states, likewise."""
    causal: bool = True
    """Whether a token's hidden state is independent of the tokens after it."""

    def open(
        self, network: Network, capacity: int = 0, *, logits: bool = True
    ) -> SharedSession | PlainSession:
        if self.name == "shared":
            return SharedSession(network, capacity, logits=logits)
        return PlainSession(network, cached=self.name == "plain")


PLAIN, UNCACHED = EnginePath("plain"), EnginePath("uncached")


def choose_path(network: Network) -> EnginePath:
    with nullcontext() if network.exact else FixedRouting():
        expected = trial(network, UNCACHED.open(network))
        if _reads_ahead(network):
            return EnginePath("uncached", "it attends to later tokens", causal=False)
        windows, shared = shared_windows(network.model), SharedSession(network, 4, logits=True)
        reason = windows if isinstance(windows, str) else _why_unusable(network, shared, expected)
        if not reason:
            return EnginePath("shared", "", shared.token_bytes, shared.rollout_bytes)
        plain_fails = _why_unusable(network, PLAIN.open(network), expected)
        return EnginePath("uncached" if plain_fails else "plain", reason)


def _reads_ahead(network: Network) -> bool:
    """Whether the first token's hidden state changes with what follows it."""
    prompts = ([11, 12, 13, 14, 15, 16, 17], [11, 31, 32, 33, 34, 35, 36])
    with network.running():
        (first, second), _ = UNCACHED.open(network).prefill(prompts, [[(0, 0)]] * 2, "last")
    # Experts round a token differently beside other tokens, so a causal model may differ a little.
    tolerance = 1e-4 if network.exact else 0.05
    return bool(np.linalg.norm(first - second) > tolerance * np.linalg.norm(first))


def _why_unusable(
    network: Network, session: SharedSession | PlainSession, expected: list[np.ndarray]
) -> str:
    """Why the session cannot run this model. It is empty if it can."""
    try:
        if forgets_state(network):
            return "its recurrent layers ignore their cache in a step of several tokens"
        values = trial(network, session)
    except Exception as error:  # an unknown architecture may fail in any way
        if is_out_of_memory(error):
            raise
        return f"its attention does not accept a shared cache ({type(error).__name__})"
    if isinstance(session, SharedSession):
        # The trial is too short to reach a window, so compare what the layers said of theirs.
        windows = [rules.window for _, rules in sorted(session.rules.items())]
        if windows != shared_windows(network.model):
            return "its attention layers do not take the windows that its configuration gives"
    if not agree(network, values, expected):
        return "a shared cache gives other values than a plain pass"
    return ""


def agree(network: Network, values: list[np.ndarray], expected: list[np.ndarray]) -> bool:
    """Whether two trials differ by no more than the model's dtype rounds."""
    tolerance = 1e-4 if network.exact else 0.1
    if is_quantized(network.model):
        # A last digit can move an input by a whole step. On the trial's tokens SmolLM3-3B's two
        # plain paths lie 0.06 apart, and its shared path up to 0.10 from them.
        tolerance = 0.2
    return all(
        np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs)
        for ours, theirs in zip(values, expected, strict=True)
    )


def trial(network: Network, session: SharedSession | PlainSession) -> list[np.ndarray]:
    """Hidden states and logits from a prefill and a few steps."""
    if network.config.vocab_size <= 44:
        raise InputError("This model's vocabulary is too small for text.")
    with network.running(session.attention):
        pooled, logits = session.prefill(_PROMPTS, [[(4, 4)]] * 2, "last")
        values = [np.concatenate(pooled), _on_host(logits)]
        for step in _STEPS:
            requests = {n: Request(ids, draw=0.0, keep=[len(ids) - 1]) for n, ids in step.items()}
            hidden, logits = session.decode(requests, _PROMPT_OF)
            values += [hidden.numpy(), _on_host(logits)]
    return values


def _on_host(logits: Tensor | None) -> np.ndarray:
    assert logits is not None
    return logits.to("cpu", torch.float32, copy=True).numpy()


class FixedRouting(TorchFunctionMode):
    """Within it, every router of a mixture picks its first experts, whatever their scores.

    Below float32, a last digit decides between experts that nearly tie, and the choice changes a
    token's hidden state as much as a fault would.
    """

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        arguments: Sequence[Any] = (),
        options: dict[str, Any] | None = None,
    ) -> Any:
        chooser = _first_k if function in (torch.topk, Tensor.topk) else function
        return chooser(*arguments, **options or {})


def _first_k(input: Tensor, k: int, dim: int = -1, *_: Any, **__: Any) -> Any:
    """`torch.topk` of scores that fall along ``dim``, but with the values of ``input``."""
    falling = torch.ones_like(input, dtype=torch.float32).cumsum(dim).neg()
    indices = falling.topk(k, dim).indices
    return torch.return_types.topk((input.gather(dim, indices), indices))
