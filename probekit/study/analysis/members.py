"""The members of the verdict's two sides, each fitted once for all of a layout's positions."""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float32

from probekit.core.errors import InputError
from probekit.monitors.pooling import History, MovingAverage
from probekit.monitors.protocol import Monitor, Trainable, checked_features, reads_activations
from probekit.study.analysis.learners import Custom
from probekit.study.analysis.sample import POOLED
from probekit.study.analysis.stack import Labels, Member
from probekit.study.analysis.study import POOLINGS, Point, Study, select_prefixes

OPENING = "opening"
Members = dict[tuple[str, str, int], Member]
"""By the pooling's or monitor's name, the metric, and the layer or the alternative's number."""


def allowed_probes(study: Study, own: Sequence[str]) -> list[str]:
    """What `probe_best` combines. ``own`` names the user's monitors that read activations."""
    if study.run.kind == "texts":
        return []
    wanted = study.settings.probes
    for name in wanted or ():
        if name not in (*POOLINGS, *own):
            raise InputError(
                f"probe_best has no member {name!r}. Choose from {', '.join(POOLINGS)}, or name "
                "one of your monitors that reads activations."
            )
    return [name for name in (*POOLINGS, *own) if wanted is None or name in wanted]


def pooled_states(study: Study, layout: str, layer: int, pooling: str) -> Iterator[np.ndarray]:
    """[rollout, d_model] at each position in turn. At 0 there is nothing to pool yet."""
    run, history, moving = study.run, History(study.pooled_over), MovingAverage()
    for position in study.live_positions(layout):
        place = (layout, layer, position)
        if pooling == OPENING:
            yield run.extra_hidden(OPENING, *place)
        elif pooling == "last" or not position:
            yield run.hidden(*place)
        else:
            over_tokens = study.pooled_over == "tokens"
            values = run.extra_hidden("mean", *place) if over_tokens else run.hidden(*place)
            history.add(position, values)
            yield history.mean if pooling == "mean" else moving.add(position, history.newest)


def stacked_states(
    study: Study, layout: str, layer: int, pooling: str
) -> Float32[np.ndarray, "prefix d_model"]:
    points = [Point(layout, "reasoning", at) for at in study.live_positions(layout)]
    states, samples = pooled_states(study, layout, layer, pooling), study.stack(layout).samples
    return np.concatenate(
        [select_prefixes(*each, layer) for each in zip(states, samples, points, strict=True)]
    )


def fit_pooling(
    study: Study, layout: str, layer: int, pooling: str, labels: Sequence[Labels]
) -> Members:
    stack = study.stack(layout)
    member = stack.fit(stacked_states(study, layout, layer, pooling), labels)
    return {(pooling, stack.metric, layer): member}


def fit_monitor(study: Study, layout: str, monitor: Monitor, labels: Sequence[Labels]) -> Members:
    """Within states under all ``labels``, and for pooled AUC under the first, the run's own."""
    within, view = study.stack(layout), study.stacked_view(layout)
    stacks = [(within, labels), (study.stack(layout, POOLED), labels[:1])]
    members: Members = {}
    if not isinstance(monitor, Trainable):
        for number, features in enumerate(checked_features(monitor, view)):
            for stack, own in stacks:
                members[monitor.name, stack.metric, number] = stack.fit(features, own)
        return members
    layers = study.layers if reads_activations(monitor) else [0]
    for layer in layers:
        hidden = (
            stacked_states(study, layout, layer, "last") if reads_activations(monitor) else None
        )
        member = within.fit_custom(Custom(monitor, view), hidden, labels)
        members |= {(monitor.name, stack.metric, layer): member for stack, _ in stacks}
    return members
