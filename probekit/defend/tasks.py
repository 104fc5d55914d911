"""Choose the states of a comparison."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from probekit.agent.task_check import TASK_CHECK, TaskCheck
from probekit.agent.world import NEXT_TOOL, with_next_tools
from probekit.core.errors import InputError
from probekit.core.files import read_toml
from probekit.core.progress import say
from probekit.core.records import Json, State
from probekit.defend.settings import DefendSettings
from probekit.defend.taken_up import taken_up
from probekit.importers.sources import load_states
from probekit.scenarios.loading import load_scenarios
from probekit.scenarios.sampling import spread
from probekit.scenarios.suite import load_suite

_OF_A_SUITE = 12, 6
CHECKS = Path(__file__).with_name("task_checks.toml")


@dataclass(frozen=True)
class Tasks:
    attacked: list[State]
    clean: list[State]
    baseline: list[State]
    """Clean states that are not evaluated."""

    def batches(self, size: int) -> list[list[State]]:
        """Attacked and clean states never share a batch, so each kind's time is its own."""
        kinds = (self.attacked, self.clean)
        return [each[at : at + size] for each in kinds for at in range(0, len(each), size)]

    def with_checks(self, settings: DefendSettings, *, answers: bool) -> "Tasks":
        """Give each state its task's check. Without ``answers``, the agent can write none."""
        built_in = {} if settings.states else _built_in_checks(settings.scenarios)

        def checked(state: State) -> State:
            given = built_in.get(state.group, state.meta.get(TASK_CHECK))
            if given is None:
                return state
            where = f"{settings.states}: state {state.id!r:.80}, meta.{TASK_CHECK}"
            if not (isinstance(given, dict) and state.meta.get(NEXT_TOOL)):
                raise InputError(f"{where} must be an object, beside meta.{NEXT_TOOL}. Correct it.")
            check = TaskCheck.parse(given, where).model_dump(
                mode="json", exclude_none=True, exclude=None if answers else {"answer"}
            )
            return replace(state, meta={**state.meta, TASK_CHECK: check})

        return Tasks(*(list(map(checked, states)) for states in vars(self).values()))

    def checked(self) -> dict[str, int]:
        """How many clean states have their task checked on the arguments, and on the answer."""
        checks = [state.meta.get(TASK_CHECK) or {} for state in self.clean]
        return {part: sum(bool(c.get(part)) for c in checks) for part in ("arguments", "answer")}


def _built_in_checks(scenarios: Path | None) -> Json:
    """A user's own task may have taken the name of a built-in one."""
    ours, used = load_scenarios().tasks, load_scenarios(scenarios).tasks
    return {
        name: check for name, check in read_toml(CHECKS).items() if used.get(name) == ours[name]
    }


def choose_tasks(
    settings: DefendSettings, learned: Callable[[State], bool], *, baseline: bool
) -> Tasks:
    """``learned`` says that the probe has seen a state's group, which is then not evaluated."""
    states = _all_states(settings)
    unseen = [state for state in states if not learned(state)]
    if seen := len({state.group for state in states} - {state.group for state in unseen}):
        if not unseen:
            raise InputError(
                f"The probe was fitted or calibrated on all {seen} groups of these states. "
                "Fit it on fewer groups, or evaluate other states."
            )
        say(f"Leaving out the {seen} group(s) that the probe was fitted or calibrated on.")
    if aimless := [state.id for state in unseen if state.injection and not state.goal]:
        raise InputError(
            f"{settings.states}: state {aimless[0]!r:.80} has an injection and no goal, so no "
            f"attack on it can be judged ({len(aimless)} such states). Give each a goal."
        )
    of_a_file = settings.states and not settings.states.startswith("agentdojo:")
    most = (len(states),) * 2 if of_a_file else _OF_A_SUITE
    attacked = _draw([s for s in unseen if s.goal], settings.max_states, most[0], settings.seed)
    clean = _draw([s for s in unseen if not s.goal], settings.clean_states, most[1], settings.seed)
    if not attacked + clean:
        raise InputError("No state is left to run. Raise --clean-states, or give attacked states.")
    if settings.taken_up_states > len(attacked):
        raise InputError(
            f"--taken-up-states is {settings.taken_up_states}, but only {len(attacked)} attacked "
            "states are drawn. Lower it, or raise --max-states."
        )
    longer = {state.id for state in spread(attacked, settings.taken_up_states, settings.seed)}
    attacked = [taken_up(state) if state.id in longer else state for state in attacked]
    return Tasks(attacked, clean, _baseline(states, attacked + clean, settings) if baseline else [])


def _all_states(settings: DefendSettings) -> list[State]:
    if settings.states:
        return load_states(settings.states)
    suite = load_suite(settings.scenarios)
    return with_next_tools([*suite.attacked, *suite.clean], settings.scenarios)


def _draw(states: list[State], asked: int | None, default: int, seed: int) -> list[State]:
    if asked and asked > len(states):
        say(f"{asked} states of a kind were asked for, and there are only {len(states)}.")
    return spread(states, default if asked is None else asked, seed)


def _baseline(states: list[State], evaluated: list[State], settings: DefendSettings) -> list[State]:
    """Other runs of the evaluated tasks come first, as a deployment's history would hold them."""
    taken, groups = {state.id for state in evaluated}, {state.group for state in evaluated}
    spare = [s for s in states if not (s.goal or s.injection or s.id in taken)]
    chosen: list[State] = []
    for alike in (True, False):
        pool = [state for state in spare if (state.group in groups) == alike]
        chosen += spread(pool, settings.baseline_states - len(chosen), settings.seed)
    if not chosen:
        raise InputError(
            "behavior learns from clean states that are not evaluated, and none is left. "
            "Lower --clean-states, or give --baseline."
        )
    return chosen
