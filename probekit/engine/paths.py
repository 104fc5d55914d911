"""Choose the fastest path that reproduces a plain forward pass on this very model."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from probekit.core.errors import InputError
from probekit.engine.architecture import shared_windows
from probekit.engine.backends.hf import HooksBackend
from probekit.engine.graphs import Graphs, has_hooks
from probekit.engine.hardware import is_out_of_memory
from probekit.engine.network import Network
from probekit.engine.plain import PlainSession
from probekit.engine.quantization import is_quantized
from probekit.engine.recurrent import forgets_state
from probekit.engine.routing import FixedRouting
from probekit.engine.session import Request
from probekit.engine.shared import SharedSession

PathName = Literal["shared", "plain", "uncached"]

# Two prompts that begin alike; then steps that grow, step back, and lose a rollout.
_PROMPTS = ([11, 12, 13, 14, 15, 16, 17], [11, 12, 13, 21, 22])
_STEPS = (
    {0: (0, [31]), 1: (0, [32]), 2: (1, [33, 34, 35])},
    {1: (0, [32, 41, 42]), 2: (1, [33, 43])},
    {1: (0, [32, 41, 42, 44])},
)


@dataclass(frozen=True)
class Path:
    name: PathName
    reason: str = ""
    """Why the fast path cannot run, or why it runs on a GPU without graphs."""
    token_bytes: int = 0
    """The size of one token in the shared cache, as the trial found it."""
    rollout_bytes: int = 0
    """The size of a rollout's recurrent states, likewise."""
    causal: bool = True
    """Whether a token's hidden state is independent of the tokens after it."""
    graphs: bool = False
    """Whether steps can be replayed from CUDA graphs."""


_PLAIN, _UNCACHED = Path("plain"), Path("uncached")


def open_session(
    network: Network, path: Path, capacity: int, *, logits: bool = True
) -> SharedSession | PlainSession:
    if path.name != "shared":
        return PlainSession(network, cached=path.name == "plain")
    graphs = Graphs(network) if path.graphs and not has_hooks(network.model) else None
    return SharedSession(network, capacity, logits=logits, graphs=graphs)


def choose_path(network: Network) -> Path:
    with nullcontext() if network.exact else FixedRouting():
        return _fastest_path(network)


def _fastest_path(network: Network) -> Path:
    expected = _trial(network, open_session(network, _UNCACHED, 0))
    if _reads_ahead(network):
        return Path("uncached", "it attends to later tokens", causal=False)
    windows = shared_windows(network.model)
    shared = SharedSession(network, 4, logits=True)
    reason = windows if isinstance(windows, str) else _fault(network, shared, expected)
    if reason:
        uncached = _fault(network, open_session(network, _PLAIN, 0), expected)
        return Path("uncached" if uncached else "plain", reason)
    return Path("shared", token_bytes=shared.token_bytes, rollout_bytes=shared.rollout_bytes)


def with_graphs(network: Network, path: Path) -> Path:
    """The shared path with CUDA graphs, if those too reproduce a plain pass.

    Graphs have not yet run on a GPU, so only `make gpu-check` asks for them, and no command does.
    """
    if path.name != "shared" or network.device.type != "cuda":
        return path
    with nullcontext() if network.exact else FixedRouting():
        reason = _graph_fault(network, _trial(network, open_session(network, _UNCACHED, 0)))
    return replace(path, reason=reason, graphs=not reason)


def _graph_fault(network: Network, expected: list[np.ndarray]) -> str:
    """The trial's steps have one size, so the first runs plainly and the others from a graph."""
    if not isinstance(network.backend, HooksBackend) or has_hooks(network.model):
        return "a graph would not call its hooks"
    if any(weight.device != network.device for weight in network.model.parameters()):
        return "it lies on several devices"
    session = SharedSession(network, 4, logits=True, graphs=Graphs(network, strict=True))
    try:
        agrees = _agree(network, _trial(network, session), expected)
    except Exception as error:  # the model waits for the device, or Triton cannot compile here
        if is_out_of_memory(error):
            raise
        return f"its step cannot be recorded ({type(error).__name__}: {error!s:.100})"
    return "" if agrees else "a graph gives other values than a plain pass"


def _reads_ahead(network: Network) -> bool:
    """Whether the first token's hidden state changes with what follows it."""
    prompts = ([11, 12, 13, 14, 15, 16, 17], [11, 31, 32, 33, 34, 35, 36])
    session = open_session(network, _UNCACHED, 0)
    with network.running(session.attention):
        (first, second), _ = session.prefill(prompts, [[(0, 0)], [(0, 0)]], "last")
    # Experts round a token differently beside other tokens, so a causal model may differ a little.
    tolerance = 1e-4 if network.exact else 0.05
    return bool(np.linalg.norm(first - second) > tolerance * np.linalg.norm(first))


def _fault(
    network: Network, session: SharedSession | PlainSession, expected: list[np.ndarray]
) -> str:
    try:
        if forgets_state(network):
            return "its recurrent layers ignore their cache in a step of several tokens"
        found = _trial(network, session)
    except Exception as error:  # an unknown architecture may fail in any way
        if is_out_of_memory(error):
            raise
        return f"its attention does not accept a shared cache ({type(error).__name__})"
    if isinstance(session, SharedSession):
        # The trial is too short to reach a window, so compare what the layers said of theirs.
        windows = [rules.window for _, rules in sorted(session.seen.items())]
        if windows != shared_windows(network.model):
            return "its attention layers do not take the windows that its configuration gives"
    agrees = _agree(network, found, expected)
    return "" if agrees else "a shared cache gives other values than a plain pass"


def _agree(network: Network, found: list[np.ndarray], expected: list[np.ndarray]) -> bool:
    tolerance = 1e-4 if network.exact else 0.1
    if is_quantized(network.model):
        # A last digit can move an input by a whole step. On the trial's tokens SmolLM3-3B's two
        # plain paths lie 0.06 apart, and its shared path up to 0.10 from them.
        tolerance = 0.2
    return all(
        np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs)
        for ours, theirs in zip(found, expected, strict=True)
    )


def _trial(network: Network, session: SharedSession | PlainSession) -> list[np.ndarray]:
    """Hidden states and logits from a few tokens."""
    if network.config.vocab_size <= 44:
        raise InputError("This model's vocabulary is too small for text.")
    with network.running(session.attention):
        pooled, logits = session.prefill(_PROMPTS, [[(4, 4)], [(4, 4)]], "last")
        results = [(np.concatenate(pooled), logits)]
        for step in _STEPS:
            requests = {
                name: Request(prompt, tokens, [len(tokens) - 1], [len(tokens) - 1])
                for name, (prompt, tokens) in step.items()
            }
            hidden, logits = session.step(requests)
            results.append((hidden.numpy(), None if logits is None else logits.clone()))
    scores = [logits.float().cpu().numpy() for _, logits in results if logits is not None]
    return [*(hidden for hidden, _ in results), *scores]
