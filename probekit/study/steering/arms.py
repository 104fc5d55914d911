"""Continue stored rollouts once for each arm, under that arm's steering vector."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pyarrow as pa

from probekit.core.records import Json, State
from probekit.store import commits
from probekit.study.capture.runners import Runner
from probekit.study.steering.running import PartedTable
from probekit.study.store import tables
from probekit.study.store.folder import RunFolder
from probekit.study.store.reader import StoredRun

if TYPE_CHECKING:
    from probekit.study.capture.worker import Worker

_SCHEMA = pa.schema(
    {"row": pa.int64(), "token_ids": pa.list_(pa.int32())}
    | dict.fromkeys(("arm", "state", "action", "calls", "status", "episode"), pa.string())
)
_TABLE = PartedTable("steering", "continuations.parquet", _SCHEMA)


@dataclass(frozen=True)
class Prefix:
    """A stored rollout up to the last token before steering, and each arm's steering vector."""

    row: int
    state: State
    layout: str
    prompt: Sequence[int]
    token_ids: Sequence[int]
    vectors: dict[str, np.ndarray]


def continuations(
    run: StoredRun, prefixes: Sequence[Prefix], layer: int, tokens: int, runner: Runner
) -> pd.DataFrame:
    """A row for each prefix and arm. The vector is added at ``layer``, to the next ``tokens``."""
    folder, parts = RunFolder.open(run.path.resolve()), {}
    for batch in _batches(prefixes, folder.manifest.plan.batch_rows):
        inputs = [
            [prefix.row, len(prefix.token_ids), np.array([*prefix.vectors.values()]).tolist()]
            for prefix in batch
        ]
        owner = commits.digest([run.data_digest, layer, tokens, inputs])
        parts[owner] = partial(_sample, batch, layer, tokens)
    return _TABLE.compute(folder, runner, parts)


def _batches(prefixes: Sequence[Prefix], rows: int) -> list[Sequence[Prefix]]:
    """Batches of about ``rows`` continuations. The arms of a prefix stay together."""
    size = max(1, rows // len(prefixes[0].vectors))
    return [prefixes[start : start + size] for start in range(0, len(prefixes), size)]


def _sample(
    prefixes: Sequence[Prefix], layer: int, tokens: int, worker: "Worker", batch_rows: int
) -> list[Json]:
    from probekit.engine.steering import run_pushed
    from probekit.sampling.rollouts import generator

    agent, settings, rows = worker.agent, worker.settings, []
    for batch in _batches(prefixes, batch_rows):
        labels, programs, vectors = [], [], []
        for number, prefix in enumerate(batch):
            for arm, vector in prefix.vectors.items():
                # All arms of a rollout draw the same random numbers, so only the vector differs.
                random = generator(settings.seed, "steer", prefix.row)
                program = worker.rollout(
                    prefix.state, prefix.layout, prefix.prompt, random, prefix=prefix.token_ids
                )
                labels.append({"row": prefix.row, "arm": arm, "state": prefix.state.id})
                programs.append((number, program))
                vectors.append(vector)
        turns = run_pushed(
            worker.model,
            [[*prefix.prompt, *prefix.token_ids] for prefix in batch],
            programs,
            np.array(vectors, dtype=np.float32),
            site=(settings.site, layer),
            tokens=tokens,
            capacity=max(agent.capacity(prefix.state) for prefix in batch),
            sampler=agent.sampler,
        )
        for label, turn in zip(labels, turns, strict=True):
            action = tables.action_columns(turn.action, turn.episode)
            rows.append({**label, "token_ids": turn.token_ids, **action})
    return rows
