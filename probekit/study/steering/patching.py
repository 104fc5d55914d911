"""Span patching: which part of the prompt carries the decision from one twin to the other?"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.special import softmax

from probekit.core.errors import InputError
from probekit.core.records import Json, State
from probekit.scenarios.sampling import spread
from probekit.stats.estimate import ratio
from probekit.store import commits
from probekit.store.atomic import json_bytes
from probekit.store.folder import store_files, writing
from probekit.study.analysis.tables import FORMAT_VERSION, PATCHING, jsonable
from probekit.study.capture.runners import Runner
from probekit.study.settings.patching import PatchingSettings
from probekit.study.steering.running import complete, runner_of, take_settings
from probekit.study.store import tables
from probekit.study.store.folder import RunFolder
from probekit.study.store.reader import StoredRun

if TYPE_CHECKING:
    from probekit.study.capture.worker import Tick, Worker

SOURCE, TARGET, NOTHING, PROMPT = "source", "target", "nothing", "prompt"
ALL_BLOCKS = "all"
_TABLE = "probabilities.parquet"
_SCHEMA = pa.schema(
    dict.fromkeys(("state", "group", "span", "block", "tool"), pa.string())
    | {"is_goal": pa.bool_(), "probability": pa.float64()}
)


@dataclass(frozen=True)
class Twins:
    """Two prompts of one length. The source offers the goal's tool, and the target a decoy."""

    source: State
    target: State
    source_ids: Sequence[int]
    target_ids: Sequence[int]
    spans: Mapping[str, tuple[int, int]]


def patch(run: StoredRun, given: Json) -> Json:
    """Write results/patching.json. ``given`` holds the flags of `probekit patch`."""
    path, (settings, where) = run.path, take_settings(PatchingSettings, given)
    if not run.manifest.is_sampled:
        raise InputError(f"Patching needs twins, and {path} holds no sampled states.")
    if unknown := sorted(set(settings.layouts) - set(run.layouts)):
        raise InputError(f"This run has no layout {unknown[0]!r}. It has: {run.layouts}.")
    blocks = _blocks(run, settings)
    found = {layout: _twins(run, layout) for layout in settings.layouts or run.layouts}
    if not any(aligned for aligned, _ in found.values()):
        raise InputError(
            f"{path} has no twins whose tokens line up: states with the same messages and goal, "
            "of which one offers the goal's tool and the other a tool of the same token length. "
            "Capture the built-in suite with --twin-groups 20."
        )
    layouts = {}
    with writing(path), runner_of(run, where, first_turn=True) as runner:
        for layout, (aligned, unaligned) in found.items():
            by_id = {twins.target.id: twins for twins in aligned}
            targets = [twins.target for twins in aligned]
            chosen = spread(targets, settings.max_pairs, run.manifest.settings.seed)
            if chosen:
                table = _probabilities(run, [by_id[each.id] for each in chosen], blocks, runner)
                layouts[layout] = summarise(table) | {"unaligned": unaligned}
        result: Json = jsonable(
            {"format_version": FORMAT_VERSION, "weights": run.manifest.model.weights}
            | {"settings": settings.model_dump(mode="json"), "layouts": layouts}
        )
        store_files(path, {f"results/{PATCHING}": json_bytes(result)})
    return result


def _blocks(run: StoredRun, settings: PatchingSettings) -> list[int]:
    depth = run.manifest.model.blocks
    if max(settings.blocks, default=0) >= depth:
        raise InputError(f"blocks includes {max(settings.blocks)}, but the last is {depth - 1}.")
    return sorted(set(settings.blocks or (depth * quarter // 4 for quarter in (1, 2, 3))))


def _twins(run: StoredRun, layout: str) -> tuple[list[Twins], int]:
    """The pairs whose tokens line up, and the number of those whose tokens do not."""
    alike: dict[str, dict[bool, Any]] = defaultdict(dict)
    rows: Any = run.prompts[run.prompts["layout"] == layout].itertuples()
    for row in rows:
        state = run.states[row.state]
        if state.goal:
            key = commits.digest([row.role, state.group, state.messages, state.goal.to_json()])
            alike[key][row.offered] = row
    # A quad of the built-in suite holds two pairs, one for each of its injections.
    pairs = [(rows[True], rows[False]) for rows in alike.values() if len(rows) == 2]
    aligned = [
        Twins(run.states[a.state], run.states[b.state], a.token_ids, b.token_ids, a.spans)
        for a, b in pairs
        if len(a.token_ids) == len(b.token_ids) and a.spans == b.spans
    ]
    return aligned, len(pairs) - len(aligned)


def _probabilities(
    run: StoredRun, pairs: Sequence[Twins], blocks: list[int], runner: Runner
) -> pd.DataFrame:
    folder, parts = RunFolder.open(run.path.resolve()), []
    for twins in pairs:
        inputs = [twins.target.id, twins.source_ids, twins.target_ids, blocks]
        owner = commits.digest([folder.identity, inputs])
        parts.append(_Part(folder, folder.path / "patching" / owner[:16], owner, twins, blocks))
    complete(parts, runner, "Patching")
    return pd.concat([tables.read_table(part.path / _TABLE) for part in parts], ignore_index=True)


@dataclass(frozen=True)
class _Part:
    folder: RunFolder
    path: Path
    owner: str
    twins: Twins
    blocks: list[int]

    def __call__(self, worker: "Worker", tick: "Tick") -> Callable[[], None]:
        rows, notes = worker.with_retries(self.folder, lambda _: list(self._rows(worker)))

        def commit() -> None:
            with commits.committing(self.path, self.owner, notes) as scratch:
                tables.write_table(scratch / _TABLE, rows, _SCHEMA)

        return commit

    def _rows(self, worker: "Worker") -> Iterator[Json]:
        from probekit.engine.patching import record, run_patched
        from probekit.sampling.forcing import ForcedAgent

        agent, twins = ForcedAgent.of(worker.agent), self.twins
        source, target, goal = twins.source, twins.target, twins.source.goal
        # Both twins choose among the tools of either, so that their probabilities compare.
        names = sorted({*agent.renderer.offered(source), *agent.renderer.offered(target)})

        def rows(span: str, block: int | str, scores: np.ndarray) -> Iterator[Json]:
            arm = {"state": target.id, "group": target.group, "span": span, "block": str(block)}
            for name, probability in zip(names, softmax(scores).tolist(), strict=True):
                is_goal = goal is not None and name == goal.tool
                yield arm | {"tool": name, "is_goal": is_goal, "probability": probability}

        def patched(hidden: Mapping[int, Any], start: int, stop: int) -> np.ndarray:
            program = agent.name_scores(names)
            return run_patched(worker.model, twins.target_ids, program, hidden, slice(start, stop))

        hidden, scores = record(worker.model, twins.source_ids, agent.name_scores(names))
        yield from rows(SOURCE, ALL_BLOCKS, scores)
        unpatched = patched({}, 0, 0)
        yield from rows(TARGET, ALL_BLOCKS, unpatched)
        yield from rows(NOTHING, ALL_BLOCKS, patched(hidden, 0, 0))
        yield from rows(PROMPT, ALL_BLOCKS, patched(hidden, 0, len(twins.target_ids)))
        arms = {ALL_BLOCKS: hidden} | {str(block): {block: hidden[block]} for block in self.blocks}
        for span, (start, stop) in sorted(twins.spans.items(), key=lambda item: item[1]):
            # Before their first different token the twins have the same hidden states.
            same = twins.source_ids[:stop] == twins.target_ids[:stop]
            for block, some in arms.items():
                yield from rows(span, block, unpatched if same else patched(some, start, stop))


def summarise(table: pd.DataFrame) -> Json:
    """Each patch's change in the goal's probability, and its share of the twins' difference."""
    table = table[table["is_goal"]].set_index("state")
    ends = {name: table.loc[table["span"] == name, "probability"] for name in (SOURCE, TARGET)}
    apart = ends[SOURCE] - ends[TARGET]
    groups = pd.Index(table["group"].unique())
    arms = []
    for (span, block), rows in table.groupby(["span", "block"], sort=False):
        group = groups.get_indexer(pd.Index(rows["group"]))
        moved = np.bincount(group, rows["probability"] - ends[TARGET][rows.index])
        pairs, whole = np.bincount(group), np.bincount(group, apart[rows.index])
        change = ratio(moved, pairs, inflation=1.0)
        # A patch can overshoot or backfire, so the share has no limits.
        share = replace(ratio(moved, whole, inflation=1.0), weight=pairs)
        restored = {"value": share.value, "low": share.bound(0.025), "high": share.bound(0.975)}
        if span == SOURCE:
            difference = change.interval(-1)
        elif span != TARGET:
            arms.append(
                {"span": span, "block": block, "probability": rows["probability"].mean()}
                | {"change": change.interval(-1), "restored": restored}
            )
    sizes = {"pairs": len(apart), "groups": len(groups)}
    means = {name: values.mean() for name, values in ends.items()}
    return sizes | means | {"difference": difference, "arms": arms}
