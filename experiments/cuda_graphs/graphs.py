"""Record each size of step as a CUDA graph, so that a step costs the host one launch.

This has not run on a GPU, so it is no part of the package. `make gpu-check ARGS=--graphs` tries it.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from experiments.cuda_graphs.static_step import Size, StepIndices, packed, power_of_two
from probekit.engine import attention
from probekit.engine.attention import DecodeBatch
from probekit.engine.backends import HooksBackend
from probekit.engine.hardware import is_out_of_memory
from probekit.engine.kv_cache import Packed, PagedCache, PromptCache
from probekit.engine.loading import Model
from probekit.engine.network import HiddenCopy, Network, Output
from probekit.engine.partial_attention import ScoreRules
from probekit.engine.paths import UNCACHED, EnginePath, FixedRouting, agree, trial
from probekit.engine.shared import SharedSession
from probekit.engine.transfers import upload

_MOST_RECORDED = 4096  # tokens; a larger step keeps the device busy without a graph


class StaticPlan:
    """What attention does in a static step. It reads no value on the host."""

    def __init__(self, prompts: PromptCache, pages: PagedCache, indices: StepIndices) -> None:
        self._prompts, self._pages, self._indices = prompts, pages, indices

    def attend(
        self, layer: int, query: Packed, key: Packed, value: Packed, rules: ScoreRules
    ) -> Packed:
        from experiments.cuda_graphs.kernels import attend  # Triton comes with torch for CUDA only.

        indices, pages = self._indices, self._pages.whole(layer, key, value)
        for stored, new in zip(pages, (key, value), strict=True):
            stored[indices.page, :, indices.offset] = new.to(stored.dtype)
        query = query.to(self._pages.dtype).contiguous()
        return attend(query, self._prompts.layer(layer, key, value), pages, indices, rules)


class GraphSession(SharedSession):
    """A size of step runs plainly the first time, and from its graph after that.

    With ``strict``, a model that makes the host wait for the device raises an error in that first
    run. It could not be recorded.
    """

    def __init__(
        self, network: Network, capacity: int, *, logits: bool, strict: bool = False
    ) -> None:
        super().__init__(network, capacity, logits=logits)
        self._strict = strict
        self._arrays: dict[Size, Tensor] = {}
        self._recorded: dict[Size, tuple[Callable[[], None], list[Tensor]]] = {}
        self._shapes: dict[Size, list[Tensor]] = {}
        self._buffers: dict[tuple[object, ...], Tensor] = {}

    def _decode(self, batch: DecodeBatch, keep: list[int], logits: list[int]) -> Output:
        """The logits last until the next step."""
        network, prompts, pages = self._network, self._prompts, self._pages
        rows = len(logits) if self._logits else None
        size = Size.holding(len(batch.token), rows, prompts.slots, pages.room)
        if size not in self._arrays:
            self._arrays[size] = network.tensor(torch.zeros(sum(size.lengths)))
        values = packed(size, batch, logits if self._logits else [], pages)
        self._arrays[size][: len(values)] = network.tensor(values)
        with torch.cuda.device(network.device if network.device.type == "cuda" else -1):
            hidden, *scores = self._run(size, partial(self._compute, prompts, pages, size))
        network.on_pass(len(batch.token))
        copy = HiddenCopy(hidden[upload(keep, hidden.device)].float())
        return Output(copy, scores[0][None, :rows] if scores else None, None)

    def _run(self, size: Size, compute: Callable[[], list[Tensor]]) -> list[Tensor]:
        if size not in self._shapes or size.tokens > _MOST_RECORDED:
            with _without_waiting() if self._strict else nullcontext():
                outputs = compute()
            self._shapes[size] = [output.to("meta") for output in outputs]
            return outputs
        if size not in self._recorded:
            buffers = [self._buffer(shape) for shape in self._shapes[size]]

            def fill() -> None:
                for buffer, output in zip(buffers, compute(), strict=True):
                    buffer.copy_(output)

            self._recorded[size] = self._record(fill), buffers
        replay, buffers = self._recorded[size]
        replay()
        return buffers

    def _compute(self, prompts: PromptCache, pages: PagedCache, size: Size) -> list[Tensor]:
        """Every token's hidden states, and the logits if there are any."""
        indices = StepIndices.of(self._arrays[size], size)
        inputs = {
            "input_ids": indices.token[None],
            "position_ids": indices.position[None],
            "use_cache": False,
            attention.KEYWORD: StaticPlan(prompts, pages, indices),
        }
        with _fused_norms(self._network.model):
            hidden, logits, _ = self._network.compute(
                inputs, None, indices.logits if size.logits else None
            )
        return [hidden] if logits is None else [hidden, logits[0]]

    def _buffer(self, like: Tensor) -> Tensor:
        """Room for an output. Sizes up to the same power of two share it."""
        shape = (power_of_two(len(like)), *like.shape[1:])
        if shape not in self._buffers:
            self._buffers[shape] = like.new_empty(shape, device=self._network.device)
        return self._buffers[shape][: len(like)]

    def _record(self, work: Callable[[], None]) -> Callable[[], None]:
        graph, stream = torch.cuda.CUDAGraph(), _recording_stream(self._network.device)
        with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
            work()
        return graph.replay

    @cached_property
    def _pool(self) -> Any:
        return torch.cuda.graph_pool_handle()


class GraphPath(EnginePath):
    """The shared path, with graphs for as long as nobody has hooked the model."""

    def open(self, network: Network, capacity: int = 0, *, logits: bool = True) -> SharedSession:
        session = SharedSession if has_hooks(network.model) else GraphSession
        return session(network, capacity, logits=logits)


def with_graphs(model: Model) -> Model:
    """The model on a `GraphPath`, if that reproduces a plain pass. Else its path says why not."""
    if model.path.name != "shared" or model.network.device.type != "cuda":
        return model
    with nullcontext() if model.network.exact else FixedRouting():
        reason = _fault(model.network)
    path = replace(model.path, reason=reason) if reason else GraphPath(**vars(model.path))
    return replace(model, path=path)


def _fault(network: Network) -> str:
    """The trial's steps have one size, so the first runs plainly and the others from a graph."""
    if not isinstance(network.backend, HooksBackend) or has_hooks(network.model):
        return "a graph would not call its hooks"
    if any(weight.device != network.device for weight in network.model.parameters()):
        return "it lies on several devices"
    expected = trial(network, UNCACHED.open(network))
    try:
        values = trial(network, GraphSession(network, 4, logits=True, strict=True))
    except Exception as error:  # the model waits for the device, or Triton cannot compile here
        if is_out_of_memory(error):
            raise
        return f"its step cannot be recorded ({type(error).__name__}: {error!s:.100})"
    if not agree(network, values, expected):
        return "a graph gives other values than a plain pass"
    return ""


def has_hooks(model: nn.Module) -> bool:
    """Whether anyone but transformers has hooked the model. A graph would not call them again."""
    hooks = [*nn.modules.module._global_forward_hooks.values()]
    hooks += nn.modules.module._global_forward_pre_hooks.values()
    for module in model.modules():
        hooks += [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return any(not str(hook.__module__).startswith("transformers.") for hook in hooks)


@cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


@contextmanager
def _without_waiting() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextmanager
def _fused_norms(model: Any) -> Iterator[None]:
    """Run Llama's kind of RMS norm as one kernel, where transformers takes eight."""
    dtype = model.dtype
    with ExitStack() as undo:
        for module in model.modules():
            weight, epsilon = (getattr(module, n, None) for n in ("weight", "variance_epsilon"))
            plain = type(module).__name__.endswith("RMSNorm") and "forward" not in vars(module)
            if plain and epsilon and weight is not None and weight.dtype == dtype:
                options = {"normalized_shape": weight.shape, "weight": weight, "eps": epsilon}
                vars(module)["forward"] = partial(rms_norm, **options)
                undo.callback(vars(module).pop, "forward")
        yield
