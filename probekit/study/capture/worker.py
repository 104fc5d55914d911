"""A loaded model, and the shards that it computes."""

import gc
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import fields, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch

from probekit.agent.sampled import EpisodeSampler
from probekit.core.errors import ProbekitError
from probekit.core.records import Action, Json, Rollout, State
from probekit.engine import hardware
from probekit.engine.batches import PROMPT_ROWS, Job, run_jobs
from probekit.engine.driver import Program, Query
from probekit.engine.hub import load_tokenizer
from probekit.engine.loading import Model, load_model
from probekit.engine.network import Hidden, Network
from probekit.engine.sampler import Sampler
from probekit.engine.session import CHUNK_TOKENS
from probekit.engine.shared import CachedPrefix
from probekit.prompts.layouts import Layout
from probekit.prompts.render import Renderer
from probekit.sampling.completions import Completions
from probekit.sampling.rollouts import Agent, Turn, generator
from probekit.sampling.served import Server
from probekit.sampling.trace import Readouts, Trace
from probekit.study.capture import sharing
from probekit.study.capture.rendering import layouts_of
from probekit.study.capture.replaying import Known
from probekit.study.capture.selection import without_injection
from probekit.study.settings.analysis import AnalysisSettings
from probekit.study.settings.capture import CaptureSettings
from probekit.study.store.capture import read_inputs
from probekit.study.store.folder import RunFolder
from probekit.study.store.hidden import Axis, Block, extra_axes
from probekit.study.store.manifest import Manifest
from probekit.study.store.tables import READ_ROLES
from probekit.study.store.writer import ShardData

T = TypeVar("T")
Tick = Callable[[], None]
_SERVER_WAIT = 3600  # seconds, since a request may queue behind a whole batch
_MOST_REQUESTS = 256
_DEFAULT_LAYERS = 4


class Worker:
    def __init__(self, settings: CaptureSettings, model: Any = None, tokenizer: Any = None) -> None:
        self.settings = settings
        self.model = load_model(settings, model)
        if not settings.layers and not settings.texts:
            self.model = _watching_swept_layers(self.model, settings)
        self._tokenizer = tokenizer
        self._inputs: dict[tuple[str, bool], tuple[dict[str, State], pd.DataFrame]] = {}

    @cached_property
    def agent(self) -> Agent:
        settings = self.settings
        tokenizer = self._tokenizer or load_tokenizer(settings)
        renderer = Renderer.from_settings(tokenizer, settings)
        return Agent(tokenizer, renderer, settings, self.model.end_tokens)

    @cached_property
    def _layouts(self) -> dict[str, Layout]:
        return {layout.name: layout for layout in layouts_of(self.settings)}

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

    @cached_property
    def description(self) -> tuple[Json, Json]:
        """What the manifest records of the model, and what a plan needs to know."""
        tokens = [token % self.model.network.config.vocab_size for token in range(96)]
        started = time.perf_counter()
        run_jobs(self.model, [Job[None](tokens)], 1, sampler=Sampler())
        speed = len(tokens) / (time.perf_counter() - started)
        resources = self.model.resources()
        resources["spare"] = _spare_gpu_bytes(self.model)
        prompt_rows = PROMPT_ROWS if self.model.path.name == "shared" else 1
        return self.model.info, resources | {"tokens_per_second": speed, "prompt_rows": prompt_rows}

    def shard(
        self, folder: RunFolder, index: int, tick: Tick = lambda: None, known: Known | None = None
    ) -> ShardData:
        screened = folder.manifest.plan.shards[index].role != "screening"
        if (folder.identity, screened) not in self._inputs:
            self._inputs = {(folder.identity, screened): read_inputs(folder, screened=screened)}
        states, prompts = self._inputs[folder.identity, screened]
        rows: list[Any] = list(prompts[prompts["shard"] == index].itertuples())
        if not rows:  # screening left it no state
            return ShardData([], {}, {})
        manifest = folder.manifest
        if rows[0].role == "removed":  # Later turns are rendered from the state.
            states = {row.state: without_injection(states[row.state]) for row in rows}
        compute = partial(self._texts, states, rows)
        distinct = rows
        if manifest.kind != "texts":
            if manifest.same_layouts is not None:
                distinct = sharing.distinct(rows, states, self.settings.max_turns)
            names = [
                (row, number)
                for row in distinct
                for number in self._numbers(manifest, index, states[row.state])
            ]
            compute = partial(self._rollouts, manifest, states, distinct, names, known or {}, tick)
        (rollouts, blocks), notes = self.with_retries(folder, compute)
        if len(distinct) < len(rows):
            rollouts, blocks = sharing.copied(rows, distinct, rollouts, blocks)
        if self.model.info["dtype"] == "bfloat16":
            for block in map(torch.from_numpy, blocks.values()):
                block.copy_(block.bfloat16())  # means too, so that every value packs into two bytes
        return ShardData(rollouts, blocks, notes)

    def with_retries(self, folder: RunFolder, compute: Callable[[int], T]) -> tuple[T, Json]:
        """Call ``compute`` with the planned batch size, halving it while memory runs out."""
        if self.model.info["weights"] != folder.manifest.model.weights:
            raise ProbekitError(
                "A worker loaded other weights or another dtype than the run has. Give every "
                "worker the same model files, and set dtype and revision explicitly."
            )
        planned = folder.manifest.plan.batch_rows
        size = min(planned, self.settings.batch_rows or planned)
        while size:
            try:
                result = compute(size)
            except (MemoryError, RuntimeError) as error:
                if not hardware.is_out_of_memory(error):
                    raise
            else:
                return result, {
                    "device": self.model.info["device"],
                    "threads": torch.get_num_threads(),
                    "batch_rows": size,
                    "retried_smaller": size < planned,
                }
            size //= 2
            gc.collect()
            torch.cuda.empty_cache()
        raise ProbekitError(
            "Out of memory, even with one rollout at a time. Committed shards are kept. Free "
            "some memory, or capture fewer layers or a smaller model under another name."
        )

    def _rollouts(
        self,
        manifest: Manifest,
        states: dict[str, State],
        rows: Sequence[Any],
        names: Sequence[tuple[Any, int]],
        known: Known,
        tick: Tick,
        size: int,
    ) -> tuple[list[Rollout], dict[Axis, Block]]:
        settings, agent, role = self.settings, self.agent, rows[0].role
        readouts = Readouts(manifest.positions, manifest.sentences, settings.pooling)
        if role != "main":
            readouts = Readouts(())
        reasoning = self._empty(len(names), len(readouts.positions))
        sentences = self._empty(len(names), readouts.sentences)
        extras = extra_axes(manifest) if role == "main" else []
        pools: dict[Axis, Block] = {axis: reasoning.copy() for axis in extras if axis != "opening"}
        queued = manifest.plan.shard_batches
        keys = [(row.state, row.layout, number) for row, number in names]
        drawn = {slot: _turn(known[key]) for slot, key in enumerate(keys) if key in known}
        served = bool(settings.server_url) and len(drawn) < len(names)
        if served:
            slots = [slot for slot in range(len(names)) if slot not in drawn]
            turns = self._served(states, [names[slot] for slot in slots], size, tick)
            drawn |= dict(zip(slots, turns, strict=True))
        samples = len(drawn) < len(names) and not manifest.replay
        stride = max(8, 2 * CHUNK_TOKENS // min(size, len(names) or 1))
        programs: dict[int, list[Any]] = {row.Index: [] for row in rows}
        for slot, (row, number) in enumerate(names):
            own_pools: dict[str, Block] = {axis: block[slot] for axis, block in pools.items()}
            state = states[row.state]
            trace = Trace(readouts, reasoning[slot], sentences[slot], own_pools)
            if manifest.replay:
                program = agent.replay(state, state.recorded[number], trace, stride)
            elif slot in drawn:
                program = _replay(drawn[slot], readouts, trace, stride)
            else:
                random = generator(settings.seed, role, row.state, row.layout, number)
                read = trace if role == "main" else None
                program = self.rollout(state, row.layout, row.token_ids, random, read)
            programs[row.Index].append(program)
        jobs: list[Job[Turn]] = [
            Job(
                row.token_ids,
                [*row.windows.values(), (len(row.token_ids) - 1,) * 2],
                programs[row.Index],
                agent.capacity(states[row.state]),
            )
            for row in rows
        ]
        cached: dict[int, CachedPrefix] = {}
        if "opening" in extras:
            jobs = [
                replace(j, on_cached=partial(cached.__setitem__, i)) for i, j in enumerate(jobs)
            ]
        pooled: list[Hidden] = []
        turns = [drawn[slot] for slot in sorted(drawn)]
        if role in READ_ROLES or len(drawn) < len(names):
            pooled, turns = run_jobs(
                self.model,
                jobs,
                size,
                sampler=agent.sampler if samples else None,
                pooling=settings.pooling,
                on_end=(lambda: None) if served else tick,
                queued_batches=queued,
            )
        rollouts = [
            Rollout(row.state, row.layout, number, **vars(turn))
            for (row, number), turn in zip(names, turns, strict=True)
        ]
        if role not in READ_ROLES:
            return rollouts, {}
        ends = {row.Index: hidden[-1] for row, hidden in zip(rows, pooled, strict=True)}
        for slot, (row, _) in enumerate(names):
            for block in (reasoning, *pools.values()):
                block[slot, 0] = ends[row.Index]
        blocks: dict[Axis, Block] = {"reasoning": reasoning, **pools}
        if "opening" in extras:
            blocks["opening"] = reasoning.copy()
            again = [replace(j, cached=cached.get(i), on_cached=None) for i, j in enumerate(jobs)]
            self._read_openings(again, turns, readouts.positions, blocks["opening"], size, stride)
        sharing.unify(rollouts, readouts.positions, list(blocks.values()), sentences)
        context = self._empty(len(rows), len(manifest.readouts))
        for own, row, hidden in zip(context, rows, pooled, strict=True):
            own[[manifest.readouts.index(name) for name in row.windows]] = hidden[:-1]
        return rollouts, blocks | {"sentences": sentences, "context": context}

    def _served(
        self, states: dict[str, State], names: Sequence[tuple[Any, int]], size: int, tick: Tick
    ) -> list[Turn]:
        """Sample on the server. It is checked for each shard, since it may have been restarted."""
        settings, agent = self.settings, self.agent
        programs = []
        for row, number in names:
            random = generator(settings.seed, row.role, row.state, row.layout, number)
            program = self.rollout(states[row.state], row.layout, row.token_ids, random)
            programs.append((row.token_ids, program))
        name = settings.server_model or settings.model
        with closing(Completions(settings.server_url or "", name, timeout=_SERVER_WAIT)) as remote:
            server = Server(remote, agent.stop_ids, self.model.info["context_length"])
            server.check(self.model, agent.tokenizer)
            chunk, requests = settings.reasoning_limit, min(size, _MOST_REQUESTS)
            return server.run(programs, agent.sampler, chunk=chunk, requests=requests, on_end=tick)

    def _read_openings(
        self,
        jobs: Sequence[Job[Turn]],
        turns: Sequence[Turn],
        positions: Sequence[int],
        block: Block,
        size: int,
        stride: int,
    ) -> None:
        """A pass of its own: within the sampling it would change the batches, and so the tokens."""
        rollouts, readers = zip(turns, block, strict=True), []
        for job in jobs:
            seen, programs = set(), []
            for turn, rows in islice(rollouts, len(job.programs)):
                # A prefix is read once. `unify` gives it to the other rollouts that share it.
                wanted = {}
                for position, row in zip(positions, rows, strict=True):
                    if position <= len(turn.tokens) and turn.token_ids[:position] not in seen:
                        seen.add(turn.token_ids[:position])
                        wanted[position] = row
                programs.append(self.agent.openings(turn, wanted, stride))
            readers.append(Job[None](job.prompt, (), programs, job.capacity, cached=job.cached))
        run_jobs(self.model, readers, size, sampler=None)

    def _texts(
        self, states: dict[str, State], rows: Sequence[Any], size: int
    ) -> tuple[list[Rollout], dict[Axis, Block]]:
        jobs = []
        for row in rows:
            start, stop = row.spans["text"]
            first = stop - 1 if self.settings.pooling == "last" else start
            jobs.append(Job[None](row.token_ids, [(first, stop - 1)]))
        pooled, _ = run_jobs(self.model, jobs, size, sampler=None, pooling=self.settings.pooling)
        rollouts = [
            Rollout(row.state, row.layout, 0, (), (meta["text"],), Action(meta["outcome"]))
            for row in rows
            for meta in [states[row.state].meta]
        ]
        return rollouts, {"reasoning": np.stack(pooled)}

    def _numbers(self, manifest: Manifest, index: int, state: State) -> range:
        """The indices of a state's rollouts in a shard."""
        shard = manifest.plan.shards[index]
        if shard.settled:
            first, count = shard.members[state.id]
            return range(first, first + count)
        main = len(state.recorded) if manifest.replay else self.settings.rollouts
        counts = {"twin": 0, "screening": self.settings.screening_rollouts or 0}
        return range(counts.get(shard.role, main))

    def _empty(self, rows: int, readouts: int) -> Block:
        return np.full((rows, readouts, *self.model.network.shape), np.nan, dtype=np.float32)


def _spare_gpu_bytes(model: Model) -> int:
    """The memory of the model's GPUs, less its weights. What other programs hold does not count."""
    weights = [weight for weight in model.network.model.parameters() if weight.is_cuda]
    devices = {weight.device for weight in weights}
    total = sum(torch.cuda.get_device_properties(device).total_memory for device in devices)
    return int(total - sum(weight.nbytes for weight in weights))


def _watching_swept_layers(model: Model, settings: CaptureSettings) -> Model:
    """Keep only the blocks that the analysis will read."""
    asked = settings.model_dump(include={"sweep_layers"}, exclude_unset=True)
    layers = AnalysisSettings(**{"sweep_layers": _DEFAULT_LAYERS} | asked).swept(
        model.network.layers
    )
    network = Network(model.network.backend, settings.site, layers)
    return replace(model, network=network, info=model.info | {"layers": layers})


def _turn(rollout: Rollout) -> Turn:
    return Turn(**{field.name: getattr(rollout, field.name) for field in fields(Turn)})


def _replay(turn: Turn, readouts: Readouts, trace: Trace, stride: int) -> Program[Turn]:
    """Read a rollout that is already drawn into ``trace``, as far as its last readout."""
    length = len(turn.tokens)
    read = length if readouts.sentences else min(length, max(readouts.positions, default=0))
    for start in range(0, read, stride):
        stop = min(start + stride, read)
        keep = trace.wanted(turn.tokens[:stop])
        trace.record((yield Query(turn.token_ids[:stop], keep=keep)).hidden)
    return replace(turn, sentence_ends=trace.close(length))
