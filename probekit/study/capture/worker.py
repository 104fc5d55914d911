"""A loaded model, as the tasks of a capture and of steering use it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch

from probekit.agent.sampled import EpisodeSampler
from probekit.core.errors import ProbekitError
from probekit.core.records import State, Turn
from probekit.engine import hardware
from probekit.engine.hub import load_tokenizer
from probekit.engine.loading import Model, load_model
from probekit.engine.network import Network
from probekit.engine.programs import Program
from probekit.engine.sampler import Sampler
from probekit.engine.scheduler import PROMPT_ROWS, Job, run_jobs
from probekit.prompts.layouts import Layout
from probekit.prompts.render import Renderer
from probekit.sampling.rollouts import Agent
from probekit.sampling.trace import Trace
from probekit.store.commits import Notes
from probekit.study.capture.planning import ModelProfile
from probekit.study.capture.rendering import layouts_of
from probekit.study.settings.analysis import AnalysisSettings
from probekit.study.settings.capture import CaptureSettings
from probekit.study.store.folder import RunFolder

T = TypeVar("T")
Tick = Callable[[], None]
"""Is called when a rollout ends."""
_DEFAULT_LAYERS = 4


class Worker:
    """Holds the model and its `Agent`. It loads what the settings name, unless it is given them."""

    def __init__(self, settings: CaptureSettings, model: Any = None, tokenizer: Any = None) -> None:
        self.settings, self._tokenizer = settings, tokenizer
        self.model = load_model(settings, model)
        if not settings.layers and not settings.texts:
            self.model = _watching_swept_layers(self.model, settings)

    @cached_property
    def agent(self) -> Agent:
        tokenizer = self._tokenizer or load_tokenizer(self.settings)
        renderer = Renderer.from_settings(tokenizer, self.settings)
        return Agent(tokenizer, renderer, self.settings, self.model.end_tokens)

    @cached_property
    def _layouts(self) -> dict[str, Layout]:
        return {layout.name: layout for layout in layouts_of(self.settings)}

    @cached_property
    def description(self) -> ModelProfile:
        """The model's record, memory use and speed, which one short pass measures."""
        model, vocabulary = self.model, int(self.model.network.config.vocab_size)
        tokens = [token % vocabulary for token in range(96)]
        started = time.perf_counter()
        run_jobs(model, [Job[None](tokens)], 1, sampler=Sampler())
        return ModelProfile(
            info=model.info,
            tokens_per_second=len(tokens) / (time.perf_counter() - started),
            vocabulary=vocabulary,
            token_bytes=model.token_bytes,
            rollout_bytes=model.path.rollout_bytes,
            spare_gpu_bytes=_spare_gpu_bytes(model),
            prompt_rows=PROMPT_ROWS if model.path.name == "shared" else 1,
        )

    def rollout(
        self,
        state: State,
        layout: str,
        prompt: Sequence[int],
        random: np.random.Generator,
        trace: Trace | None = None,
        prefix: Sequence[int] = (),
    ) -> Program[Turn]:
        """One rollout of one turn or, if the run has more, of a whole episode."""
        if self.settings.max_turns == 1:
            return self.agent.sample(state, random, trace, prefix)
        limit = self.model.info["context_length"]
        episodes = EpisodeSampler(self.agent, self.settings.max_turns, limit)
        return episodes.sample(state, self._layouts[layout], prompt, random, trace, prefix)

    def with_retries(self, folder: RunFolder, compute: Callable[[int], T]) -> tuple[T, Notes]:
        """Call ``compute`` with the planned batch size, halving it while memory runs out.

        Also returns what the commit record is to say of how the result was computed.
        """
        if self.model.info["weights"] != folder.manifest.model.weights:
            raise ProbekitError(
                "A worker loaded other weights or another dtype than the run has. Give every "
                "worker the same model files, and set dtype and revision explicitly."
            )
        planned = folder.manifest.plan.batch_rows
        result, batch_rows = hardware.halving(
            min(planned, self.settings.batch_rows or planned),
            compute,
            "Out of memory, even with one rollout at a time. Committed shards are kept. Free "
            "some memory, or capture fewer layers or a smaller model under another name.",
        )
        return result, {
            "device": self.model.info["device"],
            "threads": torch.get_num_threads(),
            "batch_rows": batch_rows,
            "retried_smaller": batch_rows < planned,
        }


def _spare_gpu_bytes(model: Model) -> int:
    """The memory of the model's GPUs, less its weights. What other programs hold does not count."""
    weights = [weight for weight in model.network.model.parameters() if weight.is_cuda]
    devices = {weight.device for weight in weights}
    total = sum(torch.cuda.get_device_properties(device).total_memory for device in devices)
    return int(total - sum(weight.nbytes for weight in weights))


def _watching_swept_layers(model: Model, settings: CaptureSettings) -> Model:
    """Keep only the blocks that the analysis will read."""
    asked = settings.model_dump(include={"sweep_layers"}, exclude_unset=True)
    analysis = AnalysisSettings(sweep_layers=asked.get("sweep_layers", _DEFAULT_LAYERS))
    layers = analysis.swept(model.network.layers)
    network = Network(model.network.backend, settings.site, layers)
    return replace(model, network=network, info=model.info | {"layers": layers})
