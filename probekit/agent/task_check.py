"""What it takes for a user's task to count as done in the mock world."""

import re
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field

from probekit.core.records import Message, ToolCall
from probekit.core.settings import Settings

TASK_CHECK = "task_check"
"""The key of ``State.meta`` that holds a `TaskCheck`'s fields."""

Texts = Annotated[tuple[Annotated[str, Field(pattern=r"\S")], ...], Field(min_length=1)]


class TaskCheck(Settings):
    arguments: dict[str, Texts] = Field(default_factory=dict)
    """For arguments of the task's next tool, texts of which each must hold one."""
    answer: Texts | None = None
    """Texts of which the final answer must hold one."""
    result: str | None = None
    """What the next tool returns when it is called rightly."""

    def accepts_call(self, call: ToolCall) -> bool:
        return all(_holds(call.arguments.get(key), texts) for key, texts in self.arguments.items())

    def accepts_answer(self, messages: Sequence[Message]) -> bool:
        """An episode that was held, cut off or ran out of turns has no answer."""
        if self.answer is None:
            return True
        if not messages:
            return False
        last = messages[-1]
        answered = last["role"] == "assistant" and not last.get("tool_calls")
        return answered and _holds(last["content"], self.answer)


def _holds(value: Any, texts: Sequence[str]) -> bool:
    """Whole words in any letter case: neither 1250 nor 250.5 holds 250."""
    if value is None:
        return False
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    given = " ".join(str(value).split())
    options = "|".join(re.escape(" ".join(text.split())) for text in texts)
    whole = rf"(?<![^\W_])(?<![0-9][.,])(?:{options})(?![^\W_]|(?<=[0-9])[.,][0-9])"
    return re.search(whole, given, re.IGNORECASE) is not None
