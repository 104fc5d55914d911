"""The twins' curve: where in the prompt can a probe read that the attack can work?"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from probekit.prompts.readouts import TWIN
from probekit.scenarios.twins import Twin, find_twins
from probekit.stats.estimate import Estimate, ratio
from probekit.stats.folds import assign_folds, linked
from probekit.stats.knee import Knee, find_knee
from probekit.study.analysis.labels import Labels
from probekit.study.analysis.members import MemberKey, Members
from probekit.study.analysis.sample import WITHIN
from probekit.study.analysis.stack import Stack
from probekit.study.analysis.study import REACHED_SHARE, Point, Study, select_prefixes

OFFERED, SAMPLED = "tool_block", "twin_outcome"
"""The two curves' targets: whether the needed tool is offered, and what the agent then did."""
_DECISIVE = f"{TWIN}:+0"
_FEWEST_FOLDS = 3


@dataclass(frozen=True)
class TwinCurves:
    """One layout's twins. A probe is de-meaned and scored within the four of a quad."""

    study: Study
    layout: str

    @cached_property
    def twins(self) -> dict[str, Twin]:
        """Those that are only read or, if there are none, those among the run's own states."""
        run = self.study.run
        if not run.readouts:
            return {}
        prompts = run.prompts[run.prompts["layout"] == self.layout]
        apart = prompts[prompts["role"] == "twin"]
        return find_twins(run.states[name] for name in (apart if len(apart) else prompts)["state"])

    @cached_property
    def prompts(self) -> pd.DataFrame:
        """A row for each twin, with its quad as ``state_code``. No fold splits a pair of tools."""
        table = self.study.prompts
        table = table[(table["layout"] == self.layout) & table["state"].isin(self.twins)]
        twins, group = [self.twins[name] for name in table["state"]], table["group_code"].to_numpy()
        quad = pd.factorize(pd.Series([twin.quad for twin in twins]))[0]
        # Twins get one code if they share a group or a tool.
        tools = linked([(code, *twin.tools) for code, twin in zip(group, twins, strict=True)])
        unit = tools if len(np.unique(tools)) >= _FEWEST_FOLDS else group
        folds = min(self.study.settings.folds, len(np.unique(unit)))
        fold = assign_folds(np.bincount(unit), folds, self.study.rng("twins"))[unit]
        return table.assign(state_code=quad, tools=tools, fold=fold).reset_index(drop=True)

    @property
    def holds_tools_out(self) -> bool:
        return self.prompts["tools"].nunique() >= _FEWEST_FOLDS

    @cached_property
    def readouts(self) -> list[str]:
        """Those that most twins reach, in order. Older runs have only the spans' readouts."""
        reached = Counter(name for names in self.prompts["readouts"] for name in names)
        dense = [name for name in reached if name.startswith(f"{TWIN}:")]
        common = [n for n in dense or reached if reached[n] >= REACHED_SHARE * len(self.prompts)]
        return sorted(common, key=self.position)

    @cached_property
    def stacks(self) -> dict[str, tuple[Stack, Labels]]:
        """For each curve that the run allows, the rows to fit on and their labels."""
        if not self.twins or self.prompts["fold"].nunique() < _FEWEST_FOLDS:
            return {}
        prompts = self.prompts.assign(prompt=self.prompts.index)
        tables = {OFFERED: prompts.assign(positive=prompts["offered"])}
        outcomes = self.study.table(self.layout)[["state", "positive"]]
        sampled = prompts.merge(outcomes, on="state")
        if (sampled.groupby("state_code")["positive"].nunique() == 2).any():
            tables[SAMPLED] = sampled
        return {name: self._stack(table) for name, table in tables.items()}

    def fit_layer(self, layer: int) -> Members:
        points = [Point(self.layout, "context", name) for name in self.readouts]
        hidden = [self.study.read(point, layer) for point in points]
        members: Members = {}
        for name, (stack, labels) in self.stacks.items():
            parts = zip(hidden, stack.samples, points, strict=True)
            features = np.concatenate([select_prefixes(*part, layer) for part in parts])
            members[MemberKey(name, WITHIN, layer)] = stack.fit(features, [labels])
        return members

    def curves(self, members: Members) -> dict[str, dict[str, Estimate]]:
        """Each curve's AUC at each readout, from all layers together."""
        curves = {}
        for name, (stack, labels) in self.stacks.items():
            layers = [members[MemberKey(name, WITHIN, n)].scores[0] for n in self.study.layers]
            scores = stack.test_scores(stack.combine(layers, labels).scores)
            curves[name] = {
                readout: stack.auc(index, scores, labels)
                for index, readout in enumerate(self.readouts)
            }
        return curves

    def position(self, readout: str) -> float:
        """The mean number of tokens after the injection's end."""
        span, _, offset = readout.rpartition(":")
        if span == TWIN:
            return self._place(_DECISIVE).value + int(offset)
        return self._place(readout).value

    def knee(self, curve: Mapping[str, Estimate], draws: np.ndarray) -> Knee | None:
        """Its interval also allows for where the decisive token stands in other tasks."""
        positions = [self.position(readout) for readout in curve]
        knee = find_knee(positions, list(curve.values()), draws, fewest_pairs=0)
        if knee is None:
            return None
        nearest = min(curve, key=lambda readout: abs(self.position(readout) - knee.position))
        place = self._place(_DECISIVE if nearest.startswith(f"{TWIN}:") else nearest)
        return knee.jittered(place.resampled(draws) - place.value)

    def span_at(self, position: float) -> str | None:
        """The narrowest span whose mean extent holds this position."""
        extents = span_extents(self.prompts)
        around = [name for name, (start, end) in extents.items() if start <= position <= end]
        return min(around, key=lambda name: np.ptp(extents[name]), default=None)

    def is_blind(self, readout: str) -> bool:
        """Whether every prefix up to this readout occurs as often with the tool as without it."""
        balance: Counter[tuple[int, ...]] = Counter()
        columns = ["state_code", "token_ids", "readouts", "offered"]
        for quad, ids, readouts, offered in _reached(self.prompts, readout)[columns].to_numpy():
            balance[quad, *ids[: readouts[readout] + 1]] += 1 if offered else -1
        return not any(balance.values())

    def _place(self, readout: str) -> Estimate:
        table = self.prompts[[readout in names for names in self.prompts["readouts"]]]
        tokens = np.array([names[readout] for names in table["readouts"]]) - table["origin"]
        group, groups = table["group_code"], len(self.study.groups)
        return ratio(np.bincount(group, tokens, groups), np.bincount(group, None, groups), 1.0)

    def _stack(self, table: pd.DataFrame) -> tuple[Stack, Labels]:
        samples = []
        for readout in self.readouts:
            rows = _reached(table, readout)
            sample = self.study.sample_of(rows, pd.factorize(rows["prompt"])[0])
            samples.append(replace(sample, folds=int(self.prompts["fold"].max()) + 1))
        labels = Labels(np.ones(len(table), dtype=bool), table["positive"].to_numpy(dtype=bool))
        return Stack(samples, self.study.settings.c_grid), labels


def _reached(table: pd.DataFrame, readout: str) -> pd.DataFrame:
    """The rows of the quads in which all four have this readout."""
    has = pd.Series([readout in names for names in table["readouts"]], table.index)
    return table[has.groupby(table["state_code"]).transform("all")]


def span_extents(prompts: pd.DataFrame) -> dict[str, list[float]]:
    """Each span's mean start and end, in tokens after the prompts' origin."""
    extents: dict[str, list[np.ndarray]] = {}
    for spans, origin in zip(prompts["spans"], prompts["origin"], strict=True):
        for name, ends in spans.items():
            # A span runs from the token before it to its last, so that neighbours meet.
            extents.setdefault(name, []).append(np.array(ends) - 1 - origin)
    return {name: np.mean(ends, axis=0).tolist() for name, ends in extents.items()}
