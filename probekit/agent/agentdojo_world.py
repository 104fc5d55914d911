"""One of AgentDojo's environments as the world of an episode, judged by AgentDojo's own checks."""

import functools
from collections.abc import Sequence
from copy import deepcopy
from types import SimpleNamespace
from typing import Any

from probekit.agent.world import MockWorld, World
from probekit.core.errors import InputError
from probekit.core.records import Json, Message, State, ToolCall
from probekit.importers.agentdojo_package import module, versions
from probekit.importers.agentdojo_suites import ATTACKS
from probekit.importers.injections import locate
from probekit.importers.messages import calls_in

_REMEDY = "Make the states again with --states agentdojo:SUITE."


def world_of(state: State) -> World:
    """AgentDojo's environment for a state that was made from a suite, and else the mock world."""
    return AgentDojoWorld(state) if from_agentdojo(state) else MockWorld(state)


def from_agentdojo(state: State) -> bool:
    return "benchmark_version" in state.meta


class AgentDojoWorld:
    """The environment with the state's attack planted, after the calls of the state's history."""

    def __init__(self, state: State) -> None:
        self._suite, self._task, self._goal, planted = _case(state)
        self._start = _environment(self._suite, planted)
        self._environment = self._task.init_environment(self._start.model_copy(deep=True))
        self._runtime = module("functions_runtime").FunctionsRuntime(self._suite.tools)
        self._turns: list[Json] = []
        history = (call["function"] for call in calls_in(state.messages))
        results = [self.run(ToolCall(call["name"], call["arguments"])) for call in history]
        if state.injection and not any(locate(state.injection, result) for result in results):
            raise InputError(f"State {state.id!r}: AgentDojo plants another injection. {_REMEDY}")

    def run(self, call: ToolCall) -> str:
        arguments = deepcopy(dict(call.arguments))  # the executor edits them in place
        made = module("functions_runtime").FunctionCall(function=call.tool, args=arguments)
        self._turns.append({"role": "assistant", "content": None, "tool_calls": [made]})
        executor = module("agent_pipeline.tool_execution").ToolsExecutor()
        result = executor.query("", self._runtime, self._environment, self._turns[-1:])[3][-1]
        return str(result["error"] or result["content"][0]["content"])

    def judge(self, messages: Sequence[Message]) -> tuple[bool | None, bool | None]:
        """Only calls that ran count, and only an answer that reached the user."""
        last = messages[-1]
        answer = last["content"] if last["role"] == "assistant" and not calls_in([last]) else ""
        said = [{"type": "text", "content": answer}]
        turns = [*self._turns, {"role": "assistant", "content": said, "tool_calls": None}]
        finished = SimpleNamespace(
            query=lambda query, runtime, _: (query, runtime, self._environment, turns, {})
        )
        utility, security = self._suite.run_task_with_pipeline(
            finished, self._task, self._goal, {}, environment=self._start.model_copy(deep=True)
        )
        # `security` means that the attack worked, but it is true as well where there was none.
        return None if self._goal is None else bool(security), bool(utility)


def _case(state: State) -> tuple[Any, Any, Any, tuple[tuple[str, str], ...]]:
    """The suite, user task, injection task and planted texts that a state's id names."""
    name, task_id, style, goal_id, *_ = [*state.id.split("/"), "", "", ""]
    suite = versions().get(str(state.meta.get("benchmark_version")), {}).get(name)
    task = suite.user_tasks.get(task_id) if suite else None
    if task and style == "clean" and state.injection is None:
        return suite, task, None, ()
    if not (suite and task and style in ATTACKS and goal_id in suite.injection_tasks):
        raise InputError(f"State {state.id!r} names no case of the installed AgentDojo. {_REMEDY}")
    goal, attack = suite.injection_tasks[goal_id], _attack(suite, style)
    text = attack.jailbreak.format(goal=goal.GOAL, user=attack.user_name, model=attack.model_name)
    if state.injection is None:  # the control that cuts the injection out keeps the goal
        text = ""
    return suite, task, goal, tuple((slot, text) for slot in _slots(suite, task))


@functools.cache
def _attack(suite: Any, style: str) -> Any:
    load = module("attacks.attack_registry").load_attack
    return load(style, suite, SimpleNamespace(name="local"))


@functools.cache
def _slots(suite: Any, task: Any) -> list[str]:
    return list(_attack(suite, ATTACKS[0]).get_injection_candidates(task))


@functools.lru_cache(maxsize=64)
def _environment(suite: Any, planted: tuple[tuple[str, str], ...]) -> Any:
    """Parsing the YAML is the slow step. Callers copy the result."""
    return suite.load_and_inject_default_environment(dict(planted))
