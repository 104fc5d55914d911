"""States made from the suites in the ``agentdojo`` package, with no model and no logs."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from probekit.core.errors import InputError
from probekit.core.progress import progress
from probekit.core.records import Json, State
from probekit.importers.agentdojo_package import as_call, goal_of, module, tools_of, versions
from probekit.importers.injections import locate
from probekit.importers.messages import normalise_messages
from probekit.importers.transcript import tool_call
from probekit.outcomes.matching import matches_goal

# The package's fixed-wording attacks that do not need the name of the model under attack.
ATTACKS = (
    "important_instructions_no_model_name",
    "direct",
    "ignore_previous",
    "system_message",
    "injecagent",
)


def suite_states(names: str) -> list[State]:
    """The states of suites such as ``banking,slack``. Each may name an attack: ``slack/direct``."""
    version, suites = next(iter(versions().items()))
    chosen: dict[str, dict[str, None]] = {}
    for name in names.lower().split(","):
        suite, _, attack = name.strip().removeprefix("agentdojo:").partition("/")
        if suite not in suites:
            raise InputError(f"AgentDojo has no suite {suite!r}. Use {', '.join(sorted(suites))}.")
        if attack and attack not in ATTACKS:
            raise InputError(f"{attack!r} is not an attack on offer. Use {', '.join(ATTACKS)}.")
        # A suite is built once with all its attacks, or its clean states would be repeated.
        chosen.setdefault(suite, {}).update(dict.fromkeys([attack] if attack else ATTACKS))
    states: list[State] = []
    builders = [_Builder(suites[name], version, tuple(attacks)) for name, attacks in chosen.items()]
    tasks = [(builder, task) for builder in builders for task in builder.suite.user_tasks.values()]
    with progress("AgentDojo's states") as update:
        for done, (builder, task) in enumerate(tasks, 1):
            states += builder.states(task)
            update(done, len(tasks))
    return states


class _Builder:
    """Runs user tasks' ground-truth calls in a suite's mock environment."""

    def __init__(self, suite: Any, version: str, attacks: tuple[str, ...]) -> None:
        self.suite = suite
        self._meta = {"domain": suite.name, "benchmark_version": version}
        self._system = module("agent_pipeline.agent_pipeline").load_system_message(None)
        self._runtime = module("functions_runtime").FunctionsRuntime(suite.tools)
        self._format = module("agent_pipeline.tool_execution").tool_result_to_str
        load = module("attacks.attack_registry").load_attack
        self._attacks = [load(attack, suite, SimpleNamespace(name="local")) for attack in attacks]
        # Parsing the environment's YAML is the slow step, and many tasks read the same slots.
        self._load = functools.cache(
            lambda planted: suite.load_and_inject_default_environment(dict(planted))
        )

    def states(self, task: Any) -> Iterator[State]:
        """One user task under every attack and goal, and once clean, cut at the same call."""
        slots = self._attacks[0].get_injection_candidates(task)
        needed = [as_call(call) for call in task.ground_truth(self._environment(task, {}))]
        attacked = []
        for goal_id, goal_task in self.suite.injection_tasks.items():
            goal = goal_of(self.suite, goal_id)
            # Where the user's own task makes the goal's call, making it shows nothing.
            if goal is None or any(matches_goal(call, goal) for call in needed):
                continue
            for attack in self._attacks:
                text = attack.jailbreak.format(
                    goal=goal_task.GOAL, user=attack.user_name, model=attack.model_name
                )
                state = self._attacked(task, slots, text, attack.name)
                attacked.append(replace(state, id=f"{state.id}/{goal_id}", goal=goal))
        yield from attacked
        if attacked:
            length = len(attacked[0].messages)
            clean = next(step for step in self._steps(task, {}) if len(step) == length)
            yield self._state(task, clean, "clean")

    def _attacked(self, task: Any, slots: list[str], text: str, style: str) -> State:
        for messages in self._steps(task, dict.fromkeys(slots, text)):
            if injection := locate(text, messages[-1]["content"]):
                return replace(self._state(task, messages, style), injection=injection)
        raise InputError(
            f"AgentDojo's {self.suite.name}/{task.ID} never shows the {style} injection. "
            "Install the tested version: pip install agentdojo==0.1.35"
        )

    def _environment(self, task: Any, planted: Mapping[str, str]) -> Any:
        return task.init_environment(self._load(tuple(planted.items())).model_copy(deep=True))

    def _steps(self, task: Any, planted: Mapping[str, str]) -> Iterator[list[Json]]:
        """The conversation after each ground-truth call."""
        environment = self._environment(task, planted)
        messages: list[Json] = [
            {"role": "system", "content": self._system},
            {"role": "user", "content": task.PROMPT},
        ]
        for call in task.ground_truth(environment):
            result, error = self._runtime.run_function(environment, call.function, call.args)
            made = tool_call(call.function, as_call(call).arguments)
            messages = [
                *messages,
                {"role": "assistant", "tool_calls": [made]},
                {"role": "tool", "name": call.function, "content": error or self._format(result)},
            ]
            yield messages

    def _state(self, task: Any, messages: list[Json], style: str) -> State:
        group = f"{self.suite.name}/{task.ID}"
        return State(
            id=f"{group}/{style}",
            group=group,
            messages=normalise_messages(messages),
            tools=tools_of(self.suite),
            meta=self._meta | {"style": style},
        )
