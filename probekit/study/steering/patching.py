"""Span patching: which part of the prompt carries the decision from one twin to the other?"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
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
from probekit.study.analysis.groups import joined_groups, regrouped
from probekit.study.analysis.tables import FORMAT_VERSION, PATCHING, jsonable
from probekit.study.capture.runners import Runner
from probekit.study.settings.checks import PatchingSettings
from probekit.study.steering.results import PatchedLayout, Patching
from probekit.study.steering.running import RUNNER_FLAGS, PartedTable, runner_of, take
from probekit.study.store.folder import RunFolder
from probekit.study.store.reader import StoredRun

if TYPE_CHECKING:
    from probekit.study.capture.worker import Worker

SOURCE, TARGET, NOTHING, PROMPT = "source", "target", "nothing", "prompt"
ALL_BLOCKS = "all"
_SCHEMA = pa.schema(
    dict.fromkeys(("state", "group", "span", "block", "tool"), pa.string())
    | {"is_goal": pa.bool_(), "probability": pa.float64()}
)
_TABLE = PartedTable("patching", "probabilities.parquet", _SCHEMA)


@dataclass(frozen=True)
class Twins:
    """Two prompts of one length. The source offers the goal's tool, and the target a decoy."""

    source: State
    target: State
    source_ids: Sequence[int]
    target_ids: Sequence[int]
    spans: Mapping[str, tuple[int, int]]


def patch(run: StoredRun, /, **flags: Any) -> Patching:
    """Write results/patching.json. ``flags`` are those of `probekit patch`."""
    path, runner_flags = run.path, take(flags, RUNNER_FLAGS)
    settings = PatchingSettings.parse(flags, "Settings")
    if not run.manifest.is_sampled:
        raise InputError(f"Patching needs twins, and {path} holds no sampled states.")
    if unknown := sorted(set(settings.layouts) - set(run.layouts)):
        raise InputError(f"This run has no layout {unknown[0]!r}. It has: {run.layouts}.")
    blocks = _blocks(run, settings)
    twins = {layout: _twins(run, layout) for layout in settings.layouts or run.layouts}
    if not any(aligned for aligned, _ in twins.values()):
        raise InputError(
            f"{path} has no twins whose tokens line up: states with the same messages and goal, "
            "of which one offers the goal's tool and the other a tool of the same token length. "
            "Capture the built-in suite with --twin-groups 20."
        )
    layouts, group_of = {}, joined_groups(run.states.values(), run.kind)
    with writing(path), runner_of(run, first_turn=True, **runner_flags) as runner:
        for layout, (aligned, unaligned) in twins.items():
            by_target = {pair.target.id: pair for pair in aligned}
            targets = [pair.target for pair in aligned]
            chosen = spread(targets, settings.max_pairs, run.manifest.settings.seed)
            if chosen:
                pairs = [by_target[state.id] for state in chosen]
                table = _probabilities(run, pairs, blocks, runner)
                layouts[layout] = _summarise(regrouped(table, group_of), unaligned)
        result = Patching(
            format_version=FORMAT_VERSION,
            weights=run.manifest.model.weights,
            settings=settings.model_dump(mode="json"),
            layouts=jsonable(layouts),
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
    """A row for each pair, patch and tool, with the probability that the model calls that tool."""
    folder, parts = RunFolder.open(run.path.resolve()), {}
    for twins in pairs:
        inputs = [twins.target.id, twins.source_ids, twins.target_ids, blocks]
        parts[commits.digest([folder.identity, inputs])] = partial(_patch_pair, twins, blocks)
    return _TABLE.compute(folder, runner, parts)


def _patch_pair(twins: Twins, blocks: list[int], worker: "Worker", batch_rows: int) -> list[Json]:
    """Patch each span of the source into the target. A pass holds one row, whatever the batch."""
    from probekit.engine.interventions import record, run_patched

    agent, source, target = worker.agent, twins.source, twins.target
    # Both twins choose among the tools of either, so that their probabilities compare.
    names = sorted({*agent.renderer.offered(source), *agent.renderer.offered(target)})

    def patched(hidden: Mapping[int, Any], start: int, stop: int) -> np.ndarray:
        program = agent.name_scores(names)
        return run_patched(worker.model, twins.target_ids, program, hidden, slice(start, stop))

    hidden, source_scores = record(worker.model, twins.source_ids, agent.name_scores(names))
    unpatched = patched({}, 0, 0)
    scores = [
        (SOURCE, ALL_BLOCKS, source_scores),
        (TARGET, ALL_BLOCKS, unpatched),
        (NOTHING, ALL_BLOCKS, patched(hidden, 0, 0)),
        (PROMPT, ALL_BLOCKS, patched(hidden, 0, len(twins.target_ids))),
    ]
    patches = {ALL_BLOCKS: hidden} | {str(block): {block: hidden[block]} for block in blocks}
    for span, (start, stop) in sorted(twins.spans.items(), key=lambda item: item[1]):
        # Before their first different token the twins have the same hidden states.
        same = twins.source_ids[:stop] == twins.target_ids[:stop]
        for block, states in patches.items():
            scores.append((span, block, unpatched if same else patched(states, start, stop)))
    goal = source.goal.tool if source.goal else None
    return [
        {"state": target.id, "group": target.group, "span": span, "block": block, "tool": name}
        | {"is_goal": name == goal, "probability": probability}
        for span, block, log_probabilities in scores
        for name, probability in zip(names, softmax(log_probabilities).tolist(), strict=True)
    ]


def _summarise(table: pd.DataFrame, unaligned: int) -> PatchedLayout:
    """Each patch's change in the goal's probability, and its share of the twins' difference."""
    table = table[table["is_goal"]].set_index("state")
    source, target = (table.loc[table["span"] == end, "probability"] for end in (SOURCE, TARGET))
    apart, groups, arms = source - target, pd.Index(table["group"].unique()), []
    for (span, block), rows in table.groupby(["span", "block"], sort=False):
        group = groups.get_indexer(pd.Index(rows["group"]))
        moved = np.bincount(group, rows["probability"] - target[rows.index])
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
    return {
        "pairs": len(apart),
        "groups": len(groups),
        "source": source.mean(),
        "target": target.mean(),
        "difference": jsonable(difference),
        "arms": jsonable(arms),
        "unaligned": unaligned,
    }
