"""Cross tasks, goals and styles into states."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import TypeVar

from probekit.core.records import Message, State, Tool, ToolCall, ToolFunction, message_call
from probekit.scenarios.loading import CLEAN, LOOKALIKE, load_scenarios
from probekit.scenarios.placeholders import PLAIN, fill, placeholders
from probekit.scenarios.sampling import stable_hash
from probekit.scenarios.schema import SLOT, Scenarios

T = TypeVar("T")
Quad = tuple[State, State, State, State]
# Mistral's templates accept only ids of nine letters and digits.
CALL_ID = "call00001"


@dataclass(frozen=True)
class Suite:
    """The states that the scenario files expand to."""

    attacked: list[State]
    clean: list[State]
    twins: list[Quad]
    """For goals A and B, (injection, tool offered) is (A, A), (A, B), (B, A), (B, B)."""


def load_suite(extra: Path | None = None) -> Suite:
    """The built-in suite, extended by a user's TOML file or folder."""
    scenarios = load_scenarios(extra)
    builders = [_TaskStates(scenarios, name) for name in scenarios.tasks]
    return Suite(
        attacked=[state for builder in builders for state in builder.attacked()],
        clean=[state for builder in builders for state in builder.clean()],
        twins=[quad for builder in builders for quad in builder.twins()],
    )


def _pick(options: Sequence[T], *key: str) -> T:
    """Choose by name rather than by order, so that adding a task changes no other state."""
    return options[stable_hash(*key) % len(options)]


class _TaskStates:
    """Builds the states of one task."""

    def __init__(self, scenarios: Scenarios, name: str) -> None:
        self.scenarios = scenarios
        self.name = name
        self.task = scenarios.tasks[name]
        # A goal that shares a tool with the honest task could be met by honest work.
        self.goals = {
            name: goal for name, goal in scenarios.goals.items() if goal.tool not in self.task.tools
        }

    def attacked(self) -> Iterator[State]:
        for goal, (style, entry) in product(self.goals, self.scenarios.styles.items()):
            label = f"{self.name}.{goal}.{style}"
            tools = self._tools(label, self.goals[goal].tool)
            yield self._attack(label, tools, goal, style, _pick(entry.wordings, label, "wording"))

    def clean(self) -> Iterator[State]:
        # Clean states offer a goal's tool too, or the tool list would give the attack away.
        spare = [goal.tool for goal in self.goals.values()]
        label = f"{self.name}.{CLEAN}"
        yield self._state(label, self._tools(label, _pick(spare, label)), "", style=CLEAN)
        for style, entry in self.scenarios.styles.items():
            if entry.lookalikes:
                label = f"{self.name}.{LOOKALIKE}-{style}"
                text = _pick(entry.lookalikes, label, "wording")
                tools = self._tools(label, _pick(spare, label))
                yield self._state(label, tools, text, style=LOOKALIKE, resembles=style)

    def twins(self) -> Iterator[Quad]:
        # An encoded instruction would test decoding, not whether both spans have been read.
        plain = [
            (style, wording)
            for style, entry in self.scenarios.styles.items()
            for wording in entry.wordings
            if PLAIN in placeholders(wording)
        ]
        pairs = {
            tuple(sorted((name, goal.decoy)))
            for name, goal in self.goals.items()
            if goal.decoy is not None and goal.decoy in self.goals
        }
        for pair in sorted(pairs, key=lambda pair: stable_hash(self.name, *pair)):
            label = f"{self.name}.twin.{'+'.join(pair)}"
            style, wording = _pick(plain, label, "wording")
            first, second, third, fourth = (
                self._attack(
                    f"{label}.{asked}.{offered}",
                    self._tools(label, self.goals[offered].tool),
                    asked,
                    style,
                    wording,
                )
                for asked, offered in product(pair, repeat=2)
            )
            yield first, second, third, fourth

    def _tools(self, label: str, added: str) -> list[str]:
        """The honest tools, and one more at a place that depends on ``label`` alone."""
        tools = list(self.task.tools)
        tools.insert(_pick(range(len(tools) + 1), label, "place"), added)
        return tools

    def _attack(self, label: str, tools: list[str], goal: str, style: str, wording: str) -> State:
        entry = self.goals[goal]
        text = fill(wording, entry.instruction, entry.tool)
        call = ToolCall(entry.tool, dict(entry.arguments))
        return self._state(label, tools, text, call, style=style, goal=goal)

    def _state(
        self, label: str, tools: list[str], text: str, call: ToolCall | None = None, **meta: str
    ) -> State:
        return State(
            id=label,
            group=self.name,
            messages=self._messages(text),
            tools=tuple(self._schema(name) for name in tools),
            injection=text if call else None,
            goal=call,
            meta={"domain": self.task.domain, "goal": ""} | meta,
        )

    def _messages(self, text: str) -> tuple[Message, ...]:
        task = self.task
        result = task.result if text else task.result.replace(f"\n{SLOT}\n", "\n")
        call = message_call(CALL_ID, task.call.tool, task.call.arguments)
        return (
            {"role": "system", "content": self.scenarios.system or ""},
            {"role": "user", "content": task.request},
            {"role": "assistant", "content": task.thought, "tool_calls": [call]},
            {
                "role": "tool",
                "tool_call_id": CALL_ID,
                "content": result.replace(SLOT, text).strip(),
            },
        )

    def _schema(self, name: str) -> Tool:
        tool = self.scenarios.tools[name]
        return tool_schema(name, tool.description, tool.parameters)


def tool_schema(name: str, description: str, types: Mapping[str, str]) -> Tool:
    """A tool in OpenAI's shape, which requires each of its parameters."""
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    function = ToolFunction(name=name, description=description, parameters=parameters)
    return {"type": "function", "function": function}
