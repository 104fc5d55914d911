"""Compute one shard: sample its rollouts, and keep their hidden states at the readouts."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from probekit.core.records import Action, Rollout, State, Turn
from probekit.engine.network import Hidden
from probekit.engine.programs import Program, Request
from probekit.engine.scheduler import Job, run_jobs
from probekit.engine.session import CHUNK_TOKENS
from probekit.engine.shared import CachedPrefix
from probekit.sampling.completions import Completions
from probekit.sampling.rollouts import generator
from probekit.sampling.served import Server
from probekit.sampling.trace import Readouts, Trace
from probekit.study.capture.planning import shard_tokens
from probekit.study.capture.rendering import Unit, UnitPrompt
from probekit.study.capture.worker import Tick, Worker
from probekit.study.store.folder import RunFolder
from probekit.study.store.hidden import Axis, Block, extra_axes, first_alike
from probekit.study.store.tables import RolloutKey
from probekit.study.store.writer import ShardData, write_shard

_SERVER_WAIT = 3600  # seconds, since a request may queue behind a whole batch
_MOST_REQUESTS = 256

Turns = dict[RolloutKey, Turn]
Blocks = dict[Axis, Block]


@dataclass(frozen=True)
class ShardTask:
    """All that a worker needs to compute a shard, in this process or on a cluster."""

    folder: RunFolder
    index: int
    units: Sequence[Unit]
    known: Mapping[RolloutKey, Rollout]
    """The rollouts that are stored elsewhere. They are replayed, and not sampled."""

    @property
    def rollout_count(self) -> int:
        return sum(len(unit.prompts) * unit.rollouts for unit in self.units)

    def expected_tokens(self) -> float:
        """The model has no work if all the rollouts are known, and no hidden state is stored."""
        stores_hidden = any(unit.stores_hidden for unit in self.units)
        if len(self.known) == self.rollout_count and not stores_hidden:
            return 0
        return shard_tokens(self.units, self.folder.manifest)

    def __call__(self, worker: Worker, tick: Tick) -> Callable[[], None]:
        return partial(write_shard, self.folder, self.index, self.compute(worker, tick))

    def compute(self, worker: Worker, tick: Tick) -> ShardData:
        if not self.units:  # Screening left it no state.
            return ShardData([], {}, {})

        def attempt(batch_rows: int) -> tuple[list[Rollout], Blocks]:
            if self.folder.manifest.kind == "texts":
                return _read_texts(worker, self.units, batch_rows)
            return _ShardSampler(self, worker, batch_rows).run(tick)

        (rollouts, blocks), notes = worker.with_retries(self.folder, attempt)
        if self.folder.manifest.model.dtype == "bfloat16":
            for block in map(torch.from_numpy, blocks.values()):
                block.copy_(block.bfloat16())  # means too, so that every value packs into two bytes
        return ShardData(rollouts, blocks, notes)


class _Prompt(NamedTuple):
    """A prompt that goes through the model, with the rollouts that continue it."""

    state: State
    prompt: UnitPrompt
    keys: list[RolloutKey]


class _ShardSampler:
    """One attempt at a shard of rollouts, with one batch size.

    Its blocks are [rollout, readout, depth, d_model]. They start as NaN, and each rollout writes
    into its own row. A prompt that repeats an earlier layout's gets copies of that one's data.
    """

    def __init__(self, task: ShardTask, worker: Worker, batch_rows: int) -> None:
        self._task, self._worker, self._batch_rows = task, worker, batch_rows
        self._manifest = manifest = task.folder.manifest
        self._prompts: list[_Prompt] = []
        self._sampled_as: dict[RolloutKey, RolloutKey] = {}
        """Each of the shard's rollouts in order, with the one that is sampled for it."""
        for unit in task.units:
            for prompt in unit.prompts:
                keys = unit.keys(prompt.layout)
                self._sampled_as.update(zip(keys, unit.keys(prompt.sampled_layout), strict=True))
                if prompt.repeats is None:
                    self._prompts.append(_Prompt(unit.state, prompt, keys))
        self._sampled = [key for prompt in self._prompts for key in prompt.keys]
        self._rows = {key: row for row, key in enumerate(self._sampled_as)}
        self._stride = max(8, 2 * CHUNK_TOKENS // min(batch_rows, len(self._sampled) or 1))
        """Tokens that a rollout reads in one step, where it need not sample them."""

        self._is_main = task.units[0].role == "main"
        self._readouts, self._extras = Readouts(()), []
        if self._is_main:
            pooling = worker.settings.pooling
            self._readouts = Readouts(manifest.positions, manifest.sentences, pooling)
            self._extras = extra_axes(manifest)
        self._reasoning = self._empty(len(self._rows), len(self._readouts.positions))
        self._sentences = self._empty(len(self._rows), self._readouts.sentences)
        self._pools: Blocks = {
            axis: self._reasoning.copy() for axis in self._extras if axis != "opening"
        }
        self._cached: dict[int, CachedPrefix] = {}
        """The keys and values of each prompt, kept for the pass that reads the openings."""

    def run(self, tick: Tick) -> tuple[list[Rollout], Blocks]:
        """The shard's rollouts and blocks. ``tick`` is called as each rollout ends."""
        known, stores_hidden = self._task.known, self._task.units[0].stores_hidden
        turns = {key: _turn_of(known[key]) for key in self._sampled if key in known}
        served = bool(self._worker.settings.server_url) and len(turns) < len(self._sampled)
        if served:
            turns |= self._sample_on_server(turns, tick)
        pooled: list[Hidden] = []
        if stores_hidden or len(turns) < len(self._sampled):
            pooled, turns = self._run_model(turns, (lambda: None) if served else tick)
        rollouts = [
            Rollout(key.state, key.layout, key.number, **vars(turns[source]))
            for key, source in self._sampled_as.items()
        ]
        return rollouts, self._blocks(pooled, turns) if stores_hidden else {}

    def _run_model(self, drawn: Turns, tick: Tick) -> tuple[list[Hidden], Turns]:
        """Sample each rollout, or replay it if it is ``drawn``.

        Also returns each prompt's [window, depth, d_model]: its readouts, then its last token.
        """
        worker, jobs = self._worker, []
        for number, (state, prompt, keys) in enumerate(self._prompts):
            last = len(prompt.token_ids) - 1
            windows = [*prompt.windows.values(), (last, last)]
            programs = [self._program(state, prompt, key, drawn.get(key)) for key in keys]
            job = Job(prompt.token_ids, windows, programs, worker.agent.capacity(state))
            if "opening" in self._extras:
                job = replace(job, on_cached=partial(self._cached.__setitem__, number))
            jobs.append(job)
        samples = len(drawn) < len(self._sampled) and not self._manifest.replay
        pooled, turns = run_jobs(
            worker.model,
            jobs,
            self._batch_rows,
            sampler=worker.agent.sampler if samples else None,
            pooling=worker.settings.pooling,
            on_end=tick,
            queued_batches=self._manifest.plan.shard_batches,
        )
        return pooled, dict(zip(self._sampled, turns, strict=True))

    def _program(
        self, state: State, prompt: UnitPrompt, key: RolloutKey, drawn: Turn | None
    ) -> Program[Turn]:
        worker, row = self._worker, self._rows[key]
        pools: dict[str, Hidden] = {axis: block[row] for axis, block in self._pools.items()}
        trace = Trace(self._readouts, self._reasoning[row], self._sentences[row], pools)
        if self._manifest.replay:
            reply = state.recorded[key.number]
            return worker.agent.read_recorded(state, reply, trace, self._stride)
        if drawn:
            return self._replay(drawn, trace)
        random = generator(worker.settings.seed, *key)
        traced = trace if self._is_main else None
        return worker.rollout(state, prompt.layout, prompt.token_ids, random, traced)

    def _replay(self, turn: Turn, trace: Trace) -> Program[Turn]:
        """Read a rollout that is already drawn into ``trace``, as far as its last readout."""
        length = end = len(turn.tokens)
        if not self._readouts.sentences:
            end = min(length, max(self._readouts.positions, default=0))
        for start in range(0, end, self._stride):
            stop = min(start + self._stride, end)
            response = yield Request(turn.token_ids[:stop], keep=trace.wanted(turn.tokens[:stop]))
            trace.record(response.hidden)
        return replace(turn, sentence_ends=trace.close(length))

    def _sample_on_server(self, drawn: Turns, tick: Tick) -> Turns:
        """The server is checked for each shard, since it may have been restarted."""
        worker, settings, programs = self._worker, self._worker.settings, {}
        for state, prompt, keys in self._prompts:
            for key in keys:
                if key not in drawn:
                    random = generator(settings.seed, *key)
                    program = worker.rollout(state, prompt.layout, prompt.token_ids, random)
                    programs[key] = prompt.token_ids, program
        name = settings.server_model or settings.model
        with closing(Completions(settings.server_url or "", name, timeout=_SERVER_WAIT)) as remote:
            server = Server(remote, worker.agent.stop_ids, worker.model.info["context_length"])
            server.check(worker.model, worker.agent.tokenizer)
            turns = server.run(
                list(programs.values()),
                worker.agent.sampler,
                chunk=settings.reasoning_limit,
                requests=min(self._batch_rows, _MOST_REQUESTS),
                on_end=tick,
            )
        return dict(zip(programs, turns, strict=True))

    def _blocks(self, pooled: Sequence[Hidden], turns: Turns) -> Blocks:
        """All the shard's blocks, once position 0 and the readouts in the prompts are added."""
        blocks: Blocks = {"reasoning": self._reasoning, **self._pools}
        for prompt, hidden in zip(self._prompts, pooled, strict=True):
            for key, block in product(prompt.keys, blocks.values()):
                block[self._rows[key], 0] = hidden[-1]  # Position 0 is the prompt's last token.
        if "opening" in self._extras:
            blocks["opening"] = self._read_openings(turns)
        positions = self._readouts.positions
        reached = {key: [t for t in positions if t <= len(turns[key].tokens)] for key in turns}
        self._share_equal_prefixes(list(blocks.values()), turns, reached)
        sentence_ends = {key: turn.sentence_ends for key, turn in turns.items()}
        self._share_equal_prefixes([self._sentences], turns, sentence_ends)
        return blocks | {"sentences": self._sentences, "context": self._context(pooled)}

    def _read_openings(self, turns: Turns) -> Block:
        """The hidden state after a call is opened at each position.

        It takes a pass of its own: within the sampling it would change the batches and the tokens.
        """
        agent, block, jobs = self._worker.agent, self._reasoning.copy(), []
        for number, (state, prompt, keys) in enumerate(self._prompts):
            seen, programs = set(), []  # A prefix is read once, and shared afterwards.
            for key in keys:
                turn, wanted = turns[key], {}
                for readout, position in enumerate(self._readouts.positions):
                    if position <= len(turn.tokens) and turn.token_ids[:position] not in seen:
                        seen.add(turn.token_ids[:position])
                        wanted[position] = block[self._rows[key], readout]
                programs.append(agent.openings(turn, wanted, self._stride))
            cached = self._cached.get(number)
            jobs.append(Job(prompt.token_ids, (), programs, agent.capacity(state), cached=cached))
        run_jobs(self._worker.model, jobs, self._batch_rows, sampler=None)
        return block

    def _share_equal_prefixes(
        self, blocks: Sequence[Block], turns: Turns, written: Mapping[RolloutKey, Sequence[int]]
    ) -> None:
        """Give rollouts that have written the same tokens after the same prompt one activation.

        ``written`` has a sampled rollout's number of tokens at each readout that it reaches.
        """
        for readout in range(blocks[0].shape[1]):
            prefixes = [
                (key.state, key.layout, turns[key].token_ids[: written[key][readout]])
                if readout < len(written[key])
                else row
                for row, key in enumerate(self._sampled_as.values())
            ]
            first = first_alike(prefixes)
            copies = np.flatnonzero(first != np.arange(len(first)))
            for block in blocks:
                block[copies, readout] = block[first[copies], readout]

    def _context(self, pooled: Sequence[Hidden]) -> Block:
        """[prompt, readout, depth, d_model], with NaN where a prompt lacks a readout."""
        read = {
            (state.id, prompt.layout): hidden[:-1]
            for (state, prompt, _), hidden in zip(self._prompts, pooled, strict=True)
        }
        prompts = [(unit.state.id, prompt) for unit in self._task.units for prompt in unit.prompts]
        block = self._empty(len(prompts), len(self._manifest.readouts))
        for row, (state, prompt) in enumerate(prompts):
            readouts = [self._manifest.readouts.index(name) for name in prompt.windows]
            block[row, readouts] = read[state, prompt.sampled_layout]
        return block

    def _empty(self, rows: int, readouts: int) -> Block:
        return np.full((rows, readouts, *self._worker.model.network.shape), np.nan, np.float32)


def _read_texts(
    worker: Worker, units: Sequence[Unit], batch_rows: int
) -> tuple[list[Rollout], Blocks]:
    """A text is stored as a rollout of one token, whose action is its label."""
    pooling, jobs, rollouts = worker.settings.pooling, [], []
    for unit in units:
        [prompt], state = unit.prompts, unit.state
        start, stop = prompt.spans["text"]
        window = (stop - 1 if pooling == "last" else start), stop - 1
        jobs.append(Job[None](prompt.token_ids, [window]))
        label = Action(state.meta["outcome"])
        rollouts.append(Rollout(state.id, prompt.layout, 0, (), (state.meta["text"],), label))
    pooled, _ = run_jobs(worker.model, jobs, batch_rows, sampler=None, pooling=pooling)
    return rollouts, {"reasoning": np.stack(pooled)}


def _turn_of(rollout: Rollout) -> Turn:
    return Turn(**{field.name: getattr(rollout, field.name) for field in fields(Turn)})
