"""The members of the verdict's two sides, each fitted once for all of a layout's positions."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from probekit.core.errors import InputError
from probekit.monitors.following import stored_array
from probekit.monitors.pooling import History, MovingAverage
from probekit.monitors.protocol import Monitor, Trainable, View, checked_features, reads_activations
from probekit.study.analysis.labels import Labels
from probekit.study.analysis.learners import Custom
from probekit.study.analysis.sample import POOLED, WITHIN, Metric
from probekit.study.analysis.stack import Member
from probekit.study.analysis.study import Study, select_prefixes
from probekit.study.store.hidden import HiddenRows, Layer

POOLINGS = ("last", "mean", "ema")
"""What the built-in members of `probe_best` read of the reasoning so far."""
OPENING = "opening"


class MemberKey(NamedTuple):
    name: str
    """The pooling's or the monitor's."""
    metric: Metric
    number: int
    """The layer, or which of a monitor's alternative sets of features."""


Members = dict[MemberKey, Member]


class Pooler:
    """Reads one layer along a layout's reasoning, and pools it. Give it the positions in order."""

    def __init__(self, study: Study, layout: str, layer: Layer, pooling: str) -> None:
        self._run, self._place, self._pooling = study.run, (layout, layer), pooling
        self._extra = stored_array(pooling, study.pooled_over)
        self._moving = MovingAverage()
        self.history = History(study.pooled_over)

    def at(self, position: int) -> HiddenRows:
        """[row, d_model]. The direction of an attention probe is fitted on the mean."""
        if not position and self._pooling != OPENING:  # There is nothing to pool yet.
            return self._run.hidden(*self._place, position)
        if self._extra is None:
            values = self._run.hidden(*self._place, position)
        else:
            values = self._run.extra_hidden(self._extra, *self._place, position)
        if self._pooling in ("last", OPENING) or self._extra == "max":
            return values
        self.history.add(position, values)
        if self._pooling == "ema":
            return self._moving.add(position, self.history.newest)
        return self.history.maximum if self._pooling == "max" else self.history.mean

    def through(self, positions: Iterable[int]) -> HiddenRows:
        """What `at` gives at the last of these positions."""
        for position in positions:
            pooled = self.at(position)
        return pooled


def allowed_probes(study: Study, custom: Sequence[str]) -> list[str]:
    """What `probe_best` combines. ``custom`` names the user's monitors that read activations."""
    if study.main_axis != "reasoning":
        return []
    wanted = study.settings.probes
    for name in wanted or ():
        if name not in (*POOLINGS, *custom):
            raise InputError(
                f"probe_best has no member {name!r}. Choose from {', '.join(POOLINGS)}, or name "
                "one of your monitors that reads activations."
            )
    return [name for name in (*POOLINGS, *custom) if wanted is None or name in wanted]


def stacked_hidden(study: Study, layout: str, layer: int, pooling: str) -> HiddenRows:
    """One layer's pooled hidden states, with a row for each prefix of the layout's stack."""
    pooler, parts = Pooler(study, layout, layer, pooling), []
    for point, sample in zip(study.live_points(layout), study.stack(layout).samples, strict=True):
        parts.append(select_prefixes(pooler.at(int(point.at)), sample, point, layer))
    return np.concatenate(parts)


def stacked_view(study: Study, layout: str) -> View:
    """The visible text, with a row for each prefix of the layout's stack."""
    views = list(map(study.view, study.live_points(layout), study.stack(layout).samples))
    tokens = tuple(row for view in views for row in view.tokens)
    states = tuple(state for view in views for state in view.states)
    return View(states, tokens, positions=tuple(map(len, tokens)))


def fit_pooling(
    study: Study, layout: str, layer: int, pooling: str, labels: Sequence[Labels]
) -> Members:
    """The member of `probe_best` that reads one pooling of one layer."""
    member = study.stack(layout).fit(stacked_hidden(study, layout, layer, pooling), labels)
    return {MemberKey(pooling, WITHIN, layer): member}


def fit_monitor(study: Study, layout: str, monitor: Monitor, labels: Sequence[Labels]) -> Members:
    """A monitor's members: within states under all ``labels``, and pooled under the first."""
    within, view, name = study.stack(layout), stacked_view(study, layout), monitor.name
    members: Members = {}
    if not isinstance(monitor, Trainable):
        pooled = study.stack(layout, POOLED)
        for number, features in enumerate(checked_features(monitor, view)):
            members[MemberKey(name, WITHIN, number)] = within.fit(features, labels)
            members[MemberKey(name, POOLED, number)] = pooled.fit(features, labels[:1])
        return members
    is_probe = reads_activations(monitor)
    for layer in study.layers if is_probe else [0]:
        hidden = stacked_hidden(study, layout, layer, "last") if is_probe else None
        member = within.fit_custom(Custom(monitor, view), hidden, labels)
        members |= {MemberKey(name, metric, layer): member for metric in (WITHIN, POOLED)}
    return members
