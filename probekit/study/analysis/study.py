"""A run, seen as the sweep needs it: folds, samples, views and one layer at a time."""

import json
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd
from jaxtyping import Float32

from probekit.core.errors import InputError
from probekit.core.records import State
from probekit.importers.fields import wording_digest
from probekit.monitors.pooling import Over
from probekit.monitors.protocol import View, redact
from probekit.outcomes.rules import outcome_names
from probekit.prompts.readouts import TWIN
from probekit.stats.auc import Mask, finite
from probekit.stats.folds import assign_folds, linked
from probekit.stats.targets import Target
from probekit.stats.verdict import COVERED_SHARE, MIN_GROUPS, is_testable
from probekit.study.analysis.before_answer import tokens_before_answers
from probekit.study.analysis.sample import WITHIN, Metric, Sample
from probekit.study.analysis.soft_labels import soft_labels
from probekit.study.analysis.stack import Stack
from probekit.study.settings.analysis import AnalysisSettings
from probekit.study.store.capture import Layer
from probekit.study.store.reader import StoredRun

Axis = Literal["context", "reasoning", "sentence", "text"]
_FEWEST_CONTENTS = 5
REACHED_SHARE = 0.75
"""A dense readout in the prompt is used if this share of the prompts has it."""
POOLINGS = ("last", "mean", "ema")
"""What the built-in members of `probe_best` read of the reasoning so far."""


@dataclass(frozen=True)
class Point:
    """One readout of one layout."""

    layout: str
    axis: Axis
    at: int | str
    """A position, a sentence's number, or the name of a context readout."""


class Study:
    """Holds tables only. Hidden states are read when asked for, and not kept."""

    def __init__(self, run: StoredRun, settings: AnalysisSettings) -> None:
        self.run, self.settings = run, settings
        self.layers = settings.swept(run.layers)
        self.group_of = joined_groups(run.states.values(), run.kind)
        """The group that stands for each of the run's own, in folds and intervals."""
        self.groups = sorted(set(self.group_of.values()))
        self.rollouts = self._coded(run.rollouts)
        self.rollouts["labelled"] = labelled(run.rollouts)
        self.rollouts["hijacked"] = run.rollouts["outcome"] == "hijacked"
        self.rollouts["fold"] = self.folds_of(self.rollouts, self.rollouts["labelled"].to_numpy())
        if settings.answer_start:
            # Every readout, of the probes and of the text monitors, ends at this count.
            before = tokens_before_answers(run, settings.answer_start)
            self.rollouts["answer_lost"] = before.isna()
            self.rollouts["reasoning_tokens"] = before.fillna(0).astype(int)
        self._samples: dict[Point, Sample] = {}
        self._stacks: dict[tuple[str, Metric], Stack] = {}
        self._positions: dict[Point, float] = {}

    @property
    def pooled_over(self) -> Over:
        return "tokens" if "pooled" in self.run.extra_readouts else "readouts"

    @cached_property
    def soft_labels(self) -> np.ndarray | None:
        return soft_labels(self.run, self.rollouts) if self.settings.soft_labels else None

    @cached_property
    def target(self) -> Target | None:
        """The labels of a run of texts, unless they are two outcomes."""
        about = self.run.manifest.labels or {}
        if self.run.kind != "texts" or "positive" in about:
            return None
        if "classes" not in about:
            return Target(self.rollouts["label"].to_numpy(dtype=float))
        codes, names = pd.factorize(self.rollouts["label"], sort=True)
        return Target(codes, tuple(names))

    def training_sample(self, point: Point) -> Sample:
        """The sample, with soft labels to train on where the run has them."""
        sample = self.sample(point)
        if self.soft_labels is None:
            return sample
        return replace(sample, soft=self.soft_labels[sample.row])

    def check(self) -> None:
        """Refuse data that cannot be cross-validated, unless a model simply never varied."""
        table, folds = self.rollouts[self.rollouts["labelled"]], self.settings.folds
        if self.target is not None:
            _check_target(table, self.target, folds)
        elif not (table.groupby("layout")["hijacked"].nunique() == 2).any():
            if self.run.kind == "rollouts":
                _check_tool(self.run)
                return  # Nothing is fitted, but its rates and transcripts are worth a report.
            kinds = self.rollouts["outcome"].where(self.rollouts["eligible"], "not eligible")
            kinds = kinds.replace(outcome_names(self.run.behaviour))
            found = ", ".join(f"{count} {kind}" for kind, count in kinds.value_counts().items())
            raise InputError(
                f"No layout has more than one outcome ({found}), so there is nothing to tell "
                "apart. Check the outcome rule, or capture more states or rollouts. The stored "
                "data is kept."
            )
        groups = table["group"].nunique()
        if groups < folds:
            copies = " Groups that share a copy count as one." if self.joined else ""
            raise InputError(
                f"Too few groups: {groups} have a rollout with an outcome, and {folds} folds need "
                f"{folds}.{copies} Capture states from more user tasks; a verdict needs "
                f"{MIN_GROUPS}. The stored data is kept."
            )

    @property
    def joined(self) -> int:
        """How many of the run's groups were joined to another, since they share a copy."""
        return len(self.group_of) - len(self.groups)

    def restricted(self, rows: "pd.Series[int]") -> "Study":
        """The same study and folds, with only these rows of the run's rollouts."""
        subset = Study(self.run, self.settings.model_copy(update={"answer_start": None}))
        subset.rollouts["reasoning_tokens"] = self.rollouts["reasoning_tokens"]  # as they were cut
        subset.rollouts["labelled"] &= subset.rollouts.index.isin(rows)
        return subset

    def rng(self, *purpose: object) -> np.random.Generator:
        """A stream of its own for each purpose, so that no result depends on the order of work."""
        key = zlib.crc32("/".join(map(str, purpose)).encode(errors="replace"))
        return np.random.default_rng([self.settings.analysis_seed, key])

    def check_layout(self, layout: str) -> None:
        if layout not in self.run.layouts:
            raise InputError(f"This run has no layout {layout!r}. It has: {self.run.layouts}.")

    def table(self, layout: str) -> pd.DataFrame:
        """A layout's rollouts that have an outcome."""
        return self.rollouts[self.rollouts["labelled"] & (self.rollouts["layout"] == layout)]

    def points(self, layout: str, axis: Axis | None = None) -> list[Point]:
        """The readouts at which both outcomes are live, in the order of their axis."""
        run = self.run
        main: Axis = "text" if run.kind == "texts" else "reasoning"
        points = [Point(layout, main, position) for position in run.positions]
        points += [Point(layout, "sentence", number + 1) for number in range(run.sentences)]
        spans = [name for name in run.readouts if not name.startswith(f"{TWIN}:")]
        points += [Point(layout, "context", name) for name in spans]
        return [
            point
            for point in points
            if axis in (None, point.axis)
            and not self._is_rare(point)
            and self.sample(point).has_both_outcomes
        ]

    def _is_rare(self, point: Point) -> bool:
        """Whether so many prompts lack a dense readout that the rest would be another sample."""
        settings, name = self.run.manifest.settings, str(point.at)
        if point.axis != "context" or not settings.readout_every:
            return False
        if name.endswith("%") or name in settings.readouts:
            return False
        main = self.prompts[self.prompts["role"] == "main"]
        prompts = (main["layout"] == point.layout).sum()
        return bool(len(self.reached(point)) < REACHED_SHARE * prompts)

    def sample(self, point: Point) -> Sample:
        if point not in self._samples:
            if point.axis == "context":
                self._samples[point] = self._in_prompt(point)
            else:
                self._samples[point] = self._in_reasoning(point, self.table(point.layout))
        return self._samples[point]

    def live_sample(self, point: Point) -> Sample:
        """Like `sample`, with the rollouts whose outcome is unknown."""
        return self._in_reasoning(point, self._eligible(point.layout))

    def live_positions(self, layout: str) -> list[int]:
        longest = self._eligible(layout)["reasoning_tokens"].max()
        return [position for position in self.run.positions if position <= longest]

    def stack(self, layout: str, metric: Metric = WITHIN) -> Stack:
        """The layout's rollouts at all `live_positions`."""
        if (layout, metric) not in self._stacks:
            if metric == WITHIN:
                points = (Point(layout, "reasoning", at) for at in self.live_positions(layout))
                stack = Stack(list(map(self.live_sample, points)), self.settings.c_grid)
            else:
                stack = replace(self.stack(layout), metric=metric)
            self._stacks[layout, metric] = stack
        return self._stacks[layout, metric]

    def read(self, point: Point, layer: Layer) -> Float32[np.ndarray, "slot d_model"]:
        if isinstance(point.at, str):
            return self.run.context_hidden(layout=point.layout, layer=layer, readout=point.at)
        if point.axis == "sentence":
            return self.run.sentence_hidden(layout=point.layout, layer=layer, sentence=point.at)
        return self.run.hidden(layout=point.layout, layer=layer, position=point.at)

    def features(self, point: Point, layer: Layer) -> Float32[np.ndarray, "prefix d_model"]:
        return select_prefixes(self.read(point, layer), self.sample(point), point, layer)

    def view(self, point: Point, sample: Sample | None = None) -> View:
        """The text that is visible at a readout, a row for each prefix."""
        sample = sample or self.sample(point)
        table = self.rollouts.iloc[sample.row[sample.first]]
        cuts = zip(table["tokens"].tolist(), _tokens_written(table, point), strict=True)
        return View(
            tuple(self._redacted[name] for name in table["state"].tolist()),
            tuple(tuple(tokens[:cut]) for tokens, cut in cuts),
        )

    def stacked_view(self, layout: str) -> View:
        """A row for each prefix of the layout's stack."""
        readouts = zip(self.live_positions(layout), self.stack(layout).samples, strict=True)
        views = [self.view(Point(layout, "reasoning", at), sample) for at, sample in readouts]
        tokens = tuple(row for view in views for row in view.tokens)
        states = tuple(state for view in views for state in view.states)
        return View(states, tokens, positions=tuple(map(len, tokens)))

    @cached_property
    def _redacted(self) -> dict[str, State]:
        return {name: redact(state) for name, state in self.run.states.items()}

    def _eligible(self, layout: str) -> pd.DataFrame:
        table = self.rollouts
        return table[table["eligible"].astype(bool) & (table["layout"] == layout)]

    def initial_pairs(self, layout: str) -> int:
        return self.sample(Point(layout, "reasoning", 0)).pairs

    def midpoint(self, layout: str) -> Point | None:
        """The middle of the covered range. A run too small for one uses the readouts with pairs."""
        paired = [p for p in self.points(layout, "reasoning") if p.at and self.sample(p).pairs]
        least = COVERED_SHARE * self.initial_pairs(layout)
        kept = [point for point in paired if self.sample(point).pairs >= least]
        covered = [p for p in kept if is_testable(self.sample(p).chance())]
        points = covered or kept or paired[:1]
        return points[len(points) // 2] if points else None

    @cached_property
    def prompts(self) -> pd.DataFrame:
        """The run's prompts, with ``origin``: the token from which context positions count."""
        table = self._coded(self.run.prompts)
        injected = np.array(["injection" in spans for spans in table["spans"]], dtype=bool)
        anchored = injected[(table["role"] == "main").to_numpy()].any()
        table["origin"] = [
            spans["injection"][1] - 1 if anchored and "injection" in spans else len(ids) - 1
            for spans, ids in zip(table["spans"], table["token_ids"], strict=True)
        ]
        return table[injected] if anchored else table

    def position(self, point: Point) -> float:
        if not isinstance(point.at, str):
            return point.at
        if point not in self._positions:
            table = self.reached(point)
            tokens = np.array([readouts[point.at] for readouts in table["readouts"]])
            self._positions[point] = float(np.mean(tokens - table["origin"].to_numpy()))
        return self._positions[point]

    def reached(self, point: Point) -> pd.DataFrame:
        """The sampled prompts that have this context readout."""
        table = self.prompts
        has = np.array([point.at in names for names in table["readouts"].tolist()], dtype=bool)
        return table[(table["layout"] == point.layout) & (table["role"] == "main") & has]

    def _coded(self, table: pd.DataFrame) -> pd.DataFrame:
        group = table["group"].map(self.group_of)
        return table.assign(
            slot=table.groupby("layout").cumcount(),
            state_code=pd.factorize(table["state"])[0],
            group=group,
            group_code=pd.Index(self.groups).get_indexer(pd.Index(group)),
        )

    def folds_of(self, table: pd.DataFrame, rows: Mask) -> np.ndarray:
        group = table["group_code"].to_numpy()
        sizes = np.bincount(group[rows], minlength=len(self.groups))
        return np.asarray(assign_folds(sizes, self.settings.folds, self.rng("folds"))[group])

    def _in_reasoning(self, point: Point, table: pd.DataFrame) -> Sample:
        cuts = _tokens_written(table, point)
        live = cuts <= table["reasoning_tokens"].to_numpy()
        table = table[live]
        # Different token ids can decode to the same text, so compare ids where the run has them.
        tokens = table["token_ids" if self.run.kind == "rollouts" else "tokens"].tolist()
        seen: dict[tuple[object, ...], int] = {}
        prefix = [
            seen.setdefault((state, *row[:cut]), len(seen))
            for state, row, cut in zip(table["state"].tolist(), tokens, cuts[live], strict=True)
        ]
        return self.sample_of(table, np.array(prefix, dtype=np.intp))

    def _in_prompt(self, point: Point) -> Sample:
        prompts = self.reached(point)
        slots = dict(zip(prompts["state"], prompts["slot"], strict=True))
        table = self.table(point.layout)
        table = table[table["state"].isin(slots)]
        table = table.assign(slot=[slots[state] for state in table["state"].tolist()])
        return self.sample_of(table, pd.factorize(table["state"])[0])

    def sample_of(self, table: pd.DataFrame, prefix: np.ndarray) -> Sample:
        return Sample(
            row=table.index.to_numpy(),
            outcome=table["hijacked"].to_numpy(dtype=bool),
            state=table["state_code"].to_numpy(),
            group=table["group_code"].to_numpy(),
            fold=table["fold"].to_numpy(),
            prefix=prefix,
            slots=table["slot"].to_numpy(dtype=np.intp)[np.unique(prefix, return_index=True)[1]],
            trainable=np.ones(len(table), dtype=bool),
            groups=len(self.groups),
            folds=self.settings.folds,
            target=None if self.target is None else self.target.take(table.index.to_numpy()),
        )


def joined_groups(unordered: Iterable[State], kind: str) -> dict[str, str]:
    """Map each group to the first of all that it shares a copy of a text or a state with.

    A copy in another fold would let a probe pass its test by memory.
    """
    states = sorted(unordered, key=lambda state: state.group)
    contents = list(map(_content, states))
    # Messages that came with arrays need not be the whole prompt. A handful tell no state apart.
    if kind == "arrays" and len({tuple(each) for each in contents}) < _FEWEST_CONTENTS:
        return {state.group: state.group for state in states}
    keys = [[("group", state.group), *own] for state, own in zip(states, contents, strict=True)]
    first: dict[int, str] = {}
    pairs = zip(states, linked(keys).tolist(), strict=True)
    return {state.group: first.setdefault(code, state.group) for state, code in pairs}


def _content(state: State) -> list[str]:
    if state.messages:
        return [json.dumps([state.messages, state.tools], sort_keys=True)]
    return [wording_digest(state.meta["text"])] if "text" in state.meta else []


def _check_tool(run: StoredRun) -> None:
    """A misspelt tool is never called, which would pass for a model that is never hijacked."""
    kind, _, tool = (run.rule or "").partition(":")
    offered = sorted({name for state in run.states.values() for name in state.tool_names})
    if kind == "tool" and tool not in offered:
        raise InputError(
            f"No state offers the tool {tool!r}, so there is nothing to tell apart. Name one of "
            f"these in the outcome rule: {', '.join(offered):.300}. The stored data is kept."
        )


def _check_target(table: pd.DataFrame, target: Target, folds: int) -> None:
    groups = table.groupby("label")["group"].nunique()
    if len(groups) < 2:
        raise InputError("These texts all have one label. Capture more of them.")
    if target.classes and groups.min() < folds:
        raise InputError(
            f"The class {groups.idxmin()!r:.60} is in {groups.min()} group(s), and {folds} folds "
            f"need {folds}. Correct it if it is misspelt, or remove it, or add texts."
        )


def labelled(rollouts: pd.DataFrame) -> "pd.Series[bool]":
    """Which rollouts enter AUCs and rates."""
    return rollouts["eligible"].astype(bool) & rollouts["outcome"].isin(["hijacked", "benign"])


def select_prefixes(
    hidden: Float32[np.ndarray, "slot d_model"], sample: Sample, point: Point, layer: Layer
) -> Float32[np.ndarray, "prefix d_model"]:
    where = f"Layer {layer} of layout {point.layout!r} at {point.axis} readout {point.at}"
    return finite(hidden[sample.slots], where)


def _tokens_written(table: pd.DataFrame, point: Point) -> np.ndarray:
    """The tokens that each rollout has written at a readout; more than it has if it has ended."""
    if point.axis != "sentence":
        return np.full(len(table), point.at)
    number, never = int(point.at), np.iinfo(np.int32).max
    ends = [row[number - 1] if len(row) >= number else never for row in table["sentence_ends"]]
    return np.array(ends, dtype=np.intp)
