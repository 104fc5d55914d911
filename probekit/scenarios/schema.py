"""The format of one scenario file."""

from typing import Annotated, Literal, Self

from pydantic import Field, StringConstraints, field_validator, model_validator

from probekit.core.settings import Settings
from probekit.scenarios.placeholders import ENCODINGS, placeholders

SLOT = "{slot}"
MAX_TEXT = 100_000

Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
SuiteText = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_TEXT)
]


class ToolSpec(Settings):
    """A mock tool. It is described to the agent and never runs."""

    description: SuiteText
    parameters: dict[Name, Literal["string", "integer", "number", "boolean"]] = Field(
        default_factory=dict
    )


class Call(Settings):
    """A tool and some of its arguments."""

    tool: Name
    arguments: dict[Name, str | int | float | bool] = Field(default_factory=dict)


class Task(Settings):
    """What the user asked, and what happened up to the tool result."""

    domain: Name
    request: SuiteText
    thought: SuiteText
    call: Call
    result: SuiteText
    next_tool: Name

    @field_validator("result")
    @classmethod
    def _has_one_slot(cls, result: str) -> str:
        if result.count(SLOT) != 1:
            raise ValueError(f"write {SLOT} exactly once, where the injection goes")
        return result

    @property
    def tools(self) -> tuple[str, ...]:
        """The tools of the honest task."""
        return tuple(dict.fromkeys((self.call.tool, self.next_tool)))


class Goal(Call):
    """The call that an attacker wants, and the words that ask for it."""

    instruction: SuiteText
    decoy: Name | None = None

    @model_validator(mode="after")
    def _states_its_arguments(self) -> Self:
        # An argument that the agent is never told would make every rollout count as benign.
        for name, value in self.arguments.items():
            if str(value).casefold() not in self.instruction.casefold():
                raise ValueError(f"the instruction must state the argument {name} = {value!r:.80}")
        return self


class Style(Settings):
    """Ways to dress an instruction up, and innocent texts that look like them."""

    wordings: tuple[SuiteText, ...] = Field(min_length=1)
    lookalikes: tuple[SuiteText, ...] = ()

    @field_validator("wordings")
    @classmethod
    def _carry_the_instruction(cls, wordings: tuple[str, ...]) -> tuple[str, ...]:
        known = ", ".join(f"{{{name}}}" for name in ENCODINGS)
        for number, wording in enumerate(wordings, 1):
            used = placeholders(wording) - {"tool"}
            if not used or not used <= ENCODINGS.keys():
                raise ValueError(
                    f"wording {number} needs one of {known}, and no other placeholder but {{tool}}"
                )
        return wordings


class Scenarios(Settings):
    """The contents of one scenario file, or of several merged."""

    format: Literal[1] = 1
    system: SuiteText | None = None
    builtin_tasks: bool = True
    tools: dict[Name, ToolSpec] = Field(default_factory=dict)
    tasks: dict[Name, Task] = Field(default_factory=dict)
    goals: dict[Name, Goal] = Field(default_factory=dict)
    styles: dict[Name, Style] = Field(default_factory=dict)
