"""A stored run as the analysis sees it: groups, folds, and a `Sample` at each readout."""

import zlib
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd

from probekit.core.errors import InputError
from probekit.core.records import State
from probekit.monitors.pooling import Over
from probekit.monitors.protocol import View, redact
from probekit.outcomes.rules import outcome_names
from probekit.prompts.readouts import TWIN
from probekit.stats.auc import Codes, finite
from probekit.stats.folds import assign_folds
from probekit.stats.targets import Target
from probekit.stats.verdict import MIN_GROUPS, is_testable, keeps_pairs
from probekit.study.analysis import labels
from probekit.study.analysis.before_answer import tokens_before_answers
from probekit.study.analysis.groups import joined_groups, regrouped
from probekit.study.analysis.labels import Labels
from probekit.study.analysis.sample import WITHIN, Metric, Sample, prefix_codes
from probekit.study.analysis.stack import Stack
from probekit.study.settings.analysis import AnalysisSettings
from probekit.study.store.hidden import HiddenRows, Layer
from probekit.study.store.reader import StoredRun

CurveAxis = Literal["context", "reasoning", "sentence", "text"]
REACHED_SHARE = 0.75
"""A dense readout in the prompt is used if this share of the prompts has it."""


@dataclass(frozen=True)
class Point:
    """One readout of one layout."""

    layout: str
    axis: CurveAxis
    at: int | str
    """A position, a sentence's number, or the name of a context readout."""


class Study:
    """Holds tables only. Hidden states are read when asked for, and not kept.

    ``rollouts`` is the run's table of rollouts or texts, with these columns more: ``labelled`` and
    ``positive``, the ``state_code``, ``group_code`` and ``fold``, and the ``hidden_row`` in its
    layout's hidden states. Such a table may be given, to study a part of the run.

    Its tables have joined groups, and those of ``run`` do not. Take intervals from these.
    """

    def __init__(
        self, run: StoredRun, settings: AnalysisSettings, rollouts: pd.DataFrame | None = None
    ) -> None:
        self.run, self.settings = run, settings
        self.layers = settings.swept(run.layers)
        self.main_axis: CurveAxis = "text" if run.kind == "texts" else "reasoning"
        self.pooled_over: Over = "tokens" if "pooled" in run.extra_readouts else "readouts"
        self.group_of = joined_groups(run.states.values(), run.kind)
        """The group that stands for each of the run's own, in folds and intervals."""
        self.groups = sorted(set(self.group_of.values()))
        self.rollouts = self._all_rollouts() if rollouts is None else rollouts
        self._samples: dict[Point, Sample] = {}
        self._stacks: dict[tuple[str, Metric], Stack] = {}
        self._positions: dict[Point, float] = {}

    def _all_rollouts(self) -> pd.DataFrame:
        table = self._coded(self.run.rollouts)
        table = table.assign(labelled=labels.labelled(table), positive=labels.is_positive(table))
        table["fold"] = self.folds_of(table, table[table["labelled"]])
        if self.settings.answer_start:
            # Every readout, of the probes and of the text monitors, ends at this count.
            before = tokens_before_answers(self.run, self.settings.answer_start)
            table["answer_lost"] = before.isna()
            table["reasoning_tokens"] = before.fillna(0).astype(int)
        return table

    def _coded(self, table: pd.DataFrame) -> pd.DataFrame:
        table = regrouped(table, self.group_of)
        return table.assign(
            hidden_row=table.groupby("layout").cumcount(),
            state_code=pd.factorize(table["state"])[0],
            group_code=pd.Index(self.groups).get_indexer(pd.Index(table["group"])),
        )

    @cached_property
    def unselected(self) -> pd.DataFrame:
        """The rollouts that rates come from, which no screening has chosen among."""
        return regrouped(self.run.unselected, self.group_of)

    @cached_property
    def removed(self) -> pd.DataFrame:
        """The rollouts with the injection cut out."""
        return regrouped(self.run.removed, self.group_of)

    def folds_of(self, table: pd.DataFrame, balanced: pd.DataFrame) -> Codes:
        """A fold for each row of the table, such that ``balanced``'s rows are spread evenly."""
        sizes = np.bincount(balanced["group_code"], minlength=len(self.groups))
        by_group = assign_folds(sizes, self.settings.folds, self.rng("folds"))
        return by_group.take(table["group_code"].to_numpy())

    def rng(self, *purpose: object) -> np.random.Generator:
        """A stream of its own for each purpose, so that no result depends on the order of work."""
        key = zlib.crc32("/".join(map(str, purpose)).encode(errors="replace"))
        return np.random.default_rng([self.settings.analysis_seed, key])

    def of_rows(self, rows: "pd.Series[int] | pd.Index") -> "Study":
        """The study with only these rows of the run's table, in the same folds."""
        kept = self.rollouts["labelled"] & self.rollouts.index.isin(rows)
        return Study(self.run, self.settings, self.rollouts.assign(labelled=kept))

    def of_groups(self, groups: Collection[str]) -> "Study":
        """The study with only these groups' rollouts, in folds of their own."""
        table = self.rollouts.copy()
        for column in ("eligible", "labelled"):
            table[column] &= table["group"].isin(groups)
        table["fold"] = self.folds_of(table, table[table["labelled"]])
        subset = Study(self.run, self.settings, table)
        subset.layers = self.layers
        return subset

    @cached_property
    def own_labels(self) -> Labels:
        table = self.rollouts
        soft = labels.soft_labels(self.run, table) if self.settings.soft_labels else None
        return Labels(table["labelled"].to_numpy(), table["positive"].to_numpy(), soft)

    @cached_property
    def other_outcomes(self) -> dict[str, "pd.Series[str]"]:
        return labels.other_outcomes(self.run, self.rollouts)

    @cached_property
    def target(self) -> Target | None:
        """The labels, if they are several classes or numbers."""
        about = self.run.manifest.labels
        if not about or "positive" in about:
            return None
        if "classes" not in about:
            return Target(self.rollouts["label"].to_numpy(dtype=float))
        codes, names = pd.factorize(self.rollouts["label"], sort=True)
        return Target(codes, tuple(names))

    def table(self, layout: str) -> pd.DataFrame:
        """A layout's rollouts that have an outcome."""
        return self.rollouts[self.rollouts["labelled"] & (self.rollouts["layout"] == layout)]

    def points(self, layout: str, axis: CurveAxis | None = None) -> list[Point]:
        """The readouts at which there are labels to tell apart, in the order of their axis."""
        run = self.run
        points = [Point(layout, self.main_axis, position) for position in run.positions]
        points += [Point(layout, "sentence", number + 1) for number in range(run.sentences)]
        spans = [name for name in run.readouts if not name.startswith(f"{TWIN}:")]
        points += [Point(layout, "context", name) for name in spans]
        points = [point for point in points if axis in (None, point.axis)]
        return [point for point in points if not self._is_rare(point) and self.sample(point).varies]

    def midpoint(self, layout: str) -> Point | None:
        """The middle of the covered range. A run too small for one uses the readouts with pairs."""
        paired = [p for p in self.points(layout, "reasoning") if p.at and self.sample(p).pairs]
        initial = self.initial_sample(layout).pairs
        kept = [point for point in paired if keeps_pairs(self.sample(point).pairs, initial)]
        covered = [point for point in kept if is_testable(self.sample(point).chance())]
        points = covered or kept or paired[:1]
        return points[len(points) // 2] if points else None

    def sample(self, point: Point) -> Sample:
        """The rollouts with an outcome that are live at a readout."""
        if point not in self._samples:
            select = self._in_prompt if point.axis == "context" else self._in_reasoning
            self._samples[point] = select(point, self.table(point.layout))
        return self._samples[point]

    def initial_sample(self, layout: str) -> Sample:
        """The sample at position 0, where every rollout is live."""
        return self.sample(Point(layout, "reasoning", 0))

    def training_sample(self, point: Point) -> Sample:
        """The sample, with soft labels to train on where the run has them."""
        sample, soft = self.sample(point), self.own_labels.soft
        return sample if soft is None else replace(sample, soft=soft[sample.row])

    def sample_of(self, table: pd.DataFrame, prefix: Codes) -> Sample:
        return Sample(
            row=table.index.to_numpy(),
            outcome=table["positive"].to_numpy(dtype=bool),
            state=table["state_code"].to_numpy(),
            group=table["group_code"].to_numpy(),
            fold=table["fold"].to_numpy(),
            prefix=prefix,
            hidden_rows=table["hidden_row"].to_numpy(dtype=np.intp)[
                np.unique(prefix, return_index=True)[1]
            ],
            trainable=np.ones(len(table), dtype=bool),
            groups=len(self.groups),
            folds=self.settings.folds,
            target=None if self.target is None else self.target.take(table.index.to_numpy()),
        )

    def _in_reasoning(self, point: Point, table: pd.DataFrame) -> Sample:
        cuts = _tokens_written(table, point)
        live = cuts <= table["reasoning_tokens"].to_numpy()
        table = table[live]
        # Different token ids can decode to the same text, so compare ids where the run has them.
        tokens = table["token_ids" if self.run.kind == "rollouts" else "tokens"].tolist()
        return self.sample_of(table, prefix_codes(table["state"].tolist(), tokens, cuts[live]))

    def _in_prompt(self, point: Point, table: pd.DataFrame) -> Sample:
        prompts = self._reached(point)
        hidden_rows = dict(zip(prompts["state"], prompts["hidden_row"], strict=True))
        table = table[table["state"].isin(hidden_rows)]
        table = table.assign(hidden_row=[hidden_rows[state] for state in table["state"].tolist()])
        return self.sample_of(table, pd.factorize(table["state"])[0])

    def live_points(self, layout: str) -> list[Point]:
        """The readouts along the reasoning that any rollout reaches, with an outcome or not."""
        longest = labels.eligible(self.rollouts, layout)["reasoning_tokens"].max()
        return [Point(layout, "reasoning", at) for at in self.run.positions if at <= longest]

    def stack(self, layout: str, metric: Metric = WITHIN) -> Stack:
        """The layout's rollouts at all `live_points`, with those whose outcome is unknown."""
        if (layout, metric) not in self._stacks:
            if metric == WITHIN:
                table = labels.eligible(self.rollouts, layout)
                samples = [self._in_reasoning(point, table) for point in self.live_points(layout)]
            else:
                samples = list(self.stack(layout).samples)
            self._stacks[layout, metric] = Stack(samples, self.settings.c_grid, metric)
        return self._stacks[layout, metric]

    def read(self, point: Point, layer: Layer) -> HiddenRows:
        """One layer's hidden states at a readout, [row, d_model]."""
        if isinstance(point.at, str):
            return self.run.context_hidden(layout=point.layout, layer=layer, readout=point.at)
        if point.axis == "sentence":
            return self.run.sentence_hidden(layout=point.layout, layer=layer, sentence=point.at)
        return self.run.hidden(layout=point.layout, layer=layer, position=point.at)

    def features(self, point: Point, layer: Layer) -> HiddenRows:
        """The same for the readout's sample, [prefix, d_model]."""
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

    @cached_property
    def _redacted(self) -> dict[str, State]:
        return {name: redact(state) for name, state in self.run.states.items()}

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
        """A readout's place on its axis. In the prompt, that is its mean distance from `origin`."""
        if not isinstance(point.at, str):
            return point.at
        if point not in self._positions:
            table = self._reached(point)
            tokens = np.array([readouts[point.at] for readouts in table["readouts"]])
            self._positions[point] = float(np.mean(tokens - table["origin"].to_numpy()))
        return self._positions[point]

    def _sampled_prompts(self, layout: str) -> pd.DataFrame:
        return self.prompts[(self.prompts["layout"] == layout) & (self.prompts["role"] == "main")]

    def _reached(self, point: Point) -> pd.DataFrame:
        """The sampled prompts that have this context readout."""
        table = self._sampled_prompts(point.layout)
        return table[np.array([point.at in names for names in table["readouts"]], dtype=bool)]

    def _is_rare(self, point: Point) -> bool:
        """Whether so many prompts lack a dense readout that the rest would be another sample."""
        settings, name = self.run.manifest.settings, str(point.at)
        if point.axis != "context" or not settings.readout_every:
            return False
        if name.endswith("%") or name in settings.readouts:
            return False
        return len(self._reached(point)) < REACHED_SHARE * len(self._sampled_prompts(point.layout))

    def check(self) -> None:
        """Refuse data that cannot be cross-validated, unless a model simply never varied."""
        table, folds = self.rollouts[self.rollouts["labelled"]], self.settings.folds
        if self.target is not None:
            _check_target(table, self.target, folds)
        elif not (table.groupby("layout")["positive"].nunique() == 2).any():
            _check_one_outcome(self.run)
            return  # Nothing is fitted, but its rates and transcripts are worth a report.
        groups = table["group"].nunique()
        if groups < folds:
            joined = len(self.groups) < len(self.group_of)
            copies = " Groups that share a copy count as one." if joined else ""
            raise InputError(
                f"Too few groups: {groups} have a rollout with an outcome, and {folds} folds need "
                f"{folds}.{copies} Capture states from more user tasks; a verdict needs "
                f"{MIN_GROUPS}. The stored data is kept."
            )

    def check_layout(self, layout: str) -> None:
        if layout not in self.run.layouts:
            raise InputError(f"This run has no layout {layout!r}. It has: {self.run.layouts}.")


def select_prefixes(hidden: HiddenRows, sample: Sample, point: Point, layer: Layer) -> HiddenRows:
    """From [row, d_model] to the sample's [prefix, d_model]."""
    where = f"Layer {layer} of layout {point.layout!r} at {point.axis} readout {point.at}"
    return finite(hidden[sample.hidden_rows], where)


def _tokens_written(table: pd.DataFrame, point: Point) -> np.ndarray:
    """The tokens that each rollout has written at a readout; more than it has if it has ended."""
    if point.axis != "sentence":
        return np.full(len(table), point.at)
    number, never = int(point.at), np.iinfo(np.int32).max
    ends = [row[number - 1] if len(row) >= number else never for row in table["sentence_ends"]]
    return np.array(ends, dtype=np.intp)


def _check_one_outcome(run: StoredRun) -> None:
    """Only sampled rollouts may all have one outcome, and not by a mistake in their rule."""
    if run.kind != "rollouts":
        outcomes = run.rollouts["outcome"].where(run.rollouts["eligible"], "not eligible")
        counts = outcomes.replace(outcome_names(run.behaviour)).value_counts()
        counted = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        raise InputError(
            f"No layout has more than one outcome ({counted}), so there is nothing to tell "
            "apart. Check the outcome rule, or capture more states or rollouts. The stored "
            "data is kept."
        )
    # A misspelt tool is never called, which would pass for a model that is never hijacked.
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
