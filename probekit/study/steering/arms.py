"""Sample the arms of the causal check, in parts that are committed one by one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pyarrow as pa

from probekit.core.records import Json, State
from probekit.store import commits
from probekit.study.capture.runners import Runner
from probekit.study.steering.running import complete
from probekit.study.store import tables
from probekit.study.store.folder import RunFolder
from probekit.study.store.reader import StoredRun

if TYPE_CHECKING:
    from probekit.study.capture.worker import Tick, Worker

_TABLE = "continuations.parquet"
_SCHEMA = pa.schema(
    {"row": pa.int64(), "token_ids": pa.list_(pa.int32())}
    | dict.fromkeys(("arm", "state", "action", "calls", "status", "episode"), pa.string())
)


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
    """Sample the parts that are missing, and read them all."""
    folder = RunFolder.open(run.path.resolve())
    size = max(1, folder.manifest.plan.batch_rows // len(prefixes[0].vectors))
    parts = []
    for start in range(0, len(prefixes), size):
        members = prefixes[start : start + size]
        inputs = [
            [p.row, len(p.token_ids), [v.tolist() for v in p.vectors.values()]] for p in members
        ]
        owner = commits.digest([run.data_digest, layer, tokens, inputs])
        path = folder.path / "steering" / owner[:16]
        parts.append(_Part(folder, path, owner, members, layer, tokens))
    complete(parts, runner, "Steering")
    return pd.concat([tables.read_table(part.path / _TABLE) for part in parts], ignore_index=True)


@dataclass(frozen=True)
class _Part:
    folder: RunFolder
    path: Path
    owner: str
    prefixes: Sequence[Prefix]
    layer: int
    tokens: int

    def __call__(self, worker: "Worker", tick: "Tick") -> Callable[[], None]:
        rows, notes = worker.with_retries(self.folder, lambda size: self._rows(worker, size))

        def commit() -> None:
            with commits.committing(self.path, self.owner, notes) as scratch:
                tables.write_table(scratch / _TABLE, rows, _SCHEMA)

        return commit

    def _rows(self, worker: "Worker", size: int) -> list[Json]:
        step = max(1, size // len(self.prefixes[0].vectors))
        rows = []
        for start in range(0, len(self.prefixes), step):
            rows += self._batch(worker, self.prefixes[start : start + step])
        return rows

    def _batch(self, worker: "Worker", prefixes: Sequence[Prefix]) -> list[Json]:
        from probekit.engine.steering import run_pushed
        from probekit.sampling.rollouts import generator

        agent, settings = worker.agent, worker.settings
        arms = [(n, each, arm) for n, each in enumerate(prefixes) for arm in each.vectors]
        # All arms of a rollout draw the same random numbers, so that only the vector differs.
        programs = [
            (
                number,
                worker.rollout(
                    each.state,
                    each.layout,
                    each.prompt,
                    generator(settings.seed, "steer", each.row),
                    prefix=each.token_ids,
                ),
            )
            for number, each, _ in arms
        ]
        turns = run_pushed(
            worker.model,
            [[*each.prompt, *each.token_ids] for each in prefixes],
            programs,
            np.array([each.vectors[arm] for _, each, arm in arms], dtype=np.float32),
            site=(settings.site, self.layer),
            tokens=self.tokens,
            capacity=max(agent.capacity(each.state) for each in prefixes),
            sampler=agent.sampler,
        )
        return [
            {"row": each.row, "arm": arm, "state": each.state.id, "token_ids": turn.token_ids}
            | tables.action_columns(turn.action, turn.episode)
            for (_, each, arm), turn in zip(arms, turns, strict=True)
        ]
