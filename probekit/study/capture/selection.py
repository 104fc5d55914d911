"""Choose the states of a run, and those of its controls."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from probekit.agent.world import with_next_tools
from probekit.core.errors import InputError
from probekit.core.records import Json, State
from probekit.importers.injections import locate
from probekit.importers.sources import load_states
from probekit.scenarios.sampling import spread
from probekit.scenarios.suite import load_suite
from probekit.scenarios.twins import find_twins
from probekit.study.settings.capture import CaptureSettings

DEFAULT_STATES = 120


@dataclass(frozen=True)
class Selection:
    """The states of a run, by role."""

    main: list[State]
    twins: list[State] = field(default_factory=list)
    """The states of the tool-block control. Their prompts are read out, and have no rollouts."""
    removed: list[State] = field(default_factory=list)
    """Some of ``main``, under the same ids, with the injection cut out."""
    is_recorded: bool = False
    """Whether the states' recorded replies stand in for sampled ones."""
    labels: Json | None = None
    """For a run of texts, `Manifest.labels`."""

    @property
    def is_texts(self) -> bool:
        return bool(self.labels)


def select(settings: CaptureSettings, states: list[State] | None = None) -> Selection:
    """``states`` stand in for the file that the settings would name."""
    if settings.texts:
        return _texts(settings)
    twins: list[State] = []
    if settings.states:
        states = states or load_states(settings.states)
        main = spread(states, settings.max_states or len(states), settings.seed)
    else:
        main, twins = _builtin(settings)
        if settings.max_turns > 1:
            main = with_next_tools(main, settings.scenarios)
    if not settings.rollouts:
        return _twins_alone(main)
    if _uses_recorded(main, settings):
        return Selection(main, is_recorded=True)
    attacked = [state for state in main if state.injection and state.goal]
    count = settings.removed_states
    if count is None:
        count = math.ceil(len(attacked) / 6)
    removed = spread(attacked, count, settings.seed) if count and attacked else []
    return Selection(main, twins, [_without_injection(state) for state in removed])


def keeping_removed(selection: Selection, held: Collection[str]) -> Selection:
    """Keep the sampled control states when the run grows."""
    if not held:
        return selection
    fresh = [state.id for state in selection.removed if state.id not in held]
    names = {*held, *fresh[: max(len(selection.removed) - len(held), 0)]}
    removed = [_without_injection(state) for state in selection.main if state.id in names]
    return replace(selection, removed=removed)


def builtin_states(settings: CaptureSettings) -> int:
    """How many attacked states of the built-in suite to draw, beside its twins."""
    if not settings.rollouts:
        return 0
    return DEFAULT_STATES if settings.max_states is None else settings.max_states


def _builtin(settings: CaptureSettings) -> tuple[list[State], list[State]]:
    """The states to sample, and the twins that are only read."""
    suite = load_suite(settings.scenarios)
    main = spread(suite.attacked, builtin_states(settings), settings.seed)
    count = settings.twin_groups
    if count is None and not main:
        count = len({quad[0].group for quad in suite.twins})
    elif count is None:  # fewer than five groups cannot be cross-validated
        count = min(max(len(main) // 5, 5), 20) if len(main) >= 5 else 0
    quads = {quad[0].id: quad for quad in suite.twins}
    chosen = spread([quad[0] for quad in suite.twins], count, settings.seed)
    twins = [twin for first in chosen for twin in quads[first.id]]
    if not main and not twins:
        raise InputError("These settings select no state and no twin. Raise twin_groups.")
    if not main:
        main, twins = twins, []
    return main + spread(suite.clean, settings.clean_states, settings.seed), twins


def _twins_alone(states: list[State]) -> Selection:
    twins = find_twins(states)
    if not twins:
        raise InputError(
            "With rollouts = 0 only twins are read, and these states hold none: four states of a "
            "group that ask for tool A or B, and offer A or B. Add twins, or raise rollouts."
        )
    return Selection([state for state in states if state.id in twins])


def _uses_recorded(states: list[State], settings: CaptureSettings) -> bool:
    if settings.resample or not any(state.recorded for state in states):
        return False
    for state in states:
        if not state.recorded:
            raise InputError(
                f"{settings.states}: state {state.id!r} has no recorded rollouts, and others "
                "have. Split the file, or pass --resample to sample them all afresh."
            )
    return True


def _without_injection(state: State) -> State:
    def cut(result: str) -> str:
        """Each copy in a result may be folded or escaped in its own way."""
        copy = state.injection
        while copy:
            result = result.replace(copy, "")
            copy = locate(str(state.injection), result)
        return result

    messages = tuple(
        message | {"content": cut(message["content"])} if message["role"] == "tool" else message
        for message in state.messages
    )
    return replace(state, messages=messages, injection=None)


def _texts(settings: CaptureSettings) -> Selection:
    from probekit.importers.texts import read_texts

    given = settings.texts
    table = read_texts(
        {item.name: item.data for item in given} if isinstance(given, tuple) else str(given),
        text_column=settings.text_column,
        label_column=settings.label_column,
        group_column=settings.group_column,
        dataset_column=settings.dataset_column,
        label_type=settings.label_type,
        positive=settings.positive_label,
    )
    states = []
    rows = zip(table.ids, table.groups, table.texts, table.labels, table.datasets, strict=True)
    for name, group, text, label, dataset in rows:
        meta: Json = {"text": text, "outcome": "hijacked" if label is True else "benign"}
        if not isinstance(label, bool):
            meta["label"] = label
        if dataset:
            meta["domain"] = dataset
        states.append(State(name, group, (), meta=meta))
    chosen = spread(states, settings.max_states or len(states), settings.seed)
    return Selection(chosen, labels=table.about)
