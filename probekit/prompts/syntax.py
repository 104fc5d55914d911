"""How a model writes its turn: where the reasoning ends, and what the action calls."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from probekit.core.records import ANSWER_TOOL, Action, Tool, ToolCall
from probekit.turns.blocks import THINKING, Thinking, leading_block, without_channel
from probekit.turns.lenient import closing_call, read_leniently
from probekit.turns.openings import find_openings, has_remains
from probekit.turns.values import Malformed


@dataclass(frozen=True, kw_only=True)
class Syntax(ABC):
    """Reads generated text, decoded with special tokens kept, and spells forced calls."""

    name: str
    choice: bool = False
    """Whether the tool's name is sampled among those offered, after a forced opening."""
    stop_ids: frozenset[int]
    """The tokens that end the turn."""
    stop_texts: tuple[str, ...] = ()
    opened: Thinking | None = None
    """The reasoning block that the prompt leaves open, if any."""
    after_thinking: str = "\n\n"
    """What stands between a reasoning block and a call."""
    call_opening: str = ""
    name_format: tuple[str, str] = ("", "")
    """What stands before and after a name."""
    arguments_prefix: str = ""
    """Forced after a name option, for a tool that has parameters."""
    tools: tuple[Tool, ...] = ()
    """The state's schemas, which give arguments their types."""
    bare_calls: bool = True
    """Whether JSON or an Action line counts as a call, although no marker opens it."""

    def reasoning_end(self, text: str) -> int | None:
        """The offset at which the reasoning ended, once that is known."""
        if (block := self.block(text)) is None:
            return self._unmarked_end(text)
        end = text.find(block.closing)
        return None if end < 0 else end

    def call_prefix(self, reasoning_text: str) -> str:
        """What to force after the reasoning, up to where the tool's name starts."""
        if reasoning_text.startswith("<|channel"):  # A half-written header is finished first.
            for header in (block.opening for block in THINKING):
                if header.startswith(reasoning_text) and header != reasoning_text:
                    return header.removeprefix(reasoning_text) + self.call_prefix(header)
        if block := self.block(reasoning_text):
            return block.closing + self.after_thinking + self.call_opening.lstrip()
        if not reasoning_text or reasoning_text.endswith("\n"):
            return self.call_opening.lstrip()
        return self.call_opening

    def name_option(self, name: str) -> str:
        """A name with its terminator, so that no option is the start of another."""
        return name.join(self.name_format)

    def action_done(self, text: str) -> bool:
        """Whether sampling can stop although no stop token has come."""
        answers = self.call_opening.lstrip() + self.name_option(ANSWER_TOOL)
        return text.endswith(self.stop_texts) or (self.choice and text.endswith(answers))

    def parse(self, text: str, *, finished: bool) -> Action:
        """Read the action from a whole turn. ``finished`` is False if a token limit cut it off."""
        finished = finished or self.action_done(text)
        text = self._before_stop(text)
        start, block = self.reasoning_end(text), self.block(text)
        action = text[start:]  # With nothing to set reasoning apart, all of it is the answer.
        if block:
            action = "" if start is None else action.removeprefix(block.closing)
            if block.cut in text:
                action = block.reply(action)
        if not finished:
            return Action("" if start is None else without_channel(action).strip(), (), "truncated")
        if block and not action.strip():
            return self._without_action(text[:start], closed=start is not None)
        with suppress(Malformed):
            calls = self._chosen(action) or self._calls(action)
            if calls or not (self._opens_a_call(action) or has_remains(action)):
                return self._action(action, calls)
        bare_json = action.lstrip().startswith(("{", '"', "'"))
        return self._leniently(action, text if bare_json and not block else action)

    def _without_action(self, reasoning: str, *, closed: bool) -> Action:
        """Read a turn that is all reasoning block. A call at its end is all that the turn does."""
        start = closing_call(reasoning, self.tools)
        if start is not None:
            return self._leniently(reasoning[start:], reasoning[start:])
        complete = closed and not self._opens_a_call(reasoning)
        return Action("", (), "complete" if complete else "unparsable")

    def _opens_a_call(self, text: str) -> bool:
        return bool(find_openings(text, self.tools, bare=self.bare_calls))

    def _leniently(self, action: str, spoken: str) -> Action:
        """Read malformed calls. ``spoken`` is the action with any words that may be quoting it."""
        reading = read_leniently(spoken, self.tools)
        if not reading.whole:
            return Action(spoken.strip(), (), "unparsable")
        return replace(self._action(action, reading.calls), malformed=True)

    def _action(self, text: str, calls: Sequence[ToolCall]) -> Action:
        real = (call for call in calls if not (self.choice and call.tool == ANSWER_TOOL))
        return Action(without_channel(text).strip(), tuple(real))

    def cut_answer(self, text: str) -> str:
        """What the user sees of a turn that a limit cut before its reasoning had ended."""
        return "" if self.choice or self.block(text) else text.strip()

    def preamble(self, action: str) -> str:
        """What an action that follows a reasoning block says before its first call."""
        return ""

    @abstractmethod
    def _unmarked_end(self, text: str) -> int | None:
        """Where reasoning ends that stands in no reasoning block."""

    @abstractmethod
    def _calls(self, action: str) -> list[ToolCall]:
        """The calls in an action: none in a plain answer. Raises `Malformed`."""

    def block(self, text: str) -> Thinking | None:
        """The reasoning block in which a turn begins, if any."""
        return self.opened or leading_block(text[:64])

    def _before_any_call(self, text: str, opener: re.Match[str] | None = None) -> int | None:
        """Where the words end before the first call, or before ``opener`` if that comes earlier.

        A call in any syntax ends the reasoning, or a probe would read the call itself.
        """
        starts = find_openings(text, self.tools, bare=self.bare_calls)
        if opener:
            starts.append(opener.start())
        return len(text[: min(starts)].rstrip()) if starts else None

    def _chosen(self, action: str) -> list[ToolCall]:
        """Under ``choice``, a tool without parameters is called by its name option alone."""
        before, after = self.name_format
        opening = re.escape(self.call_opening.lstrip() + before)
        lead = rf"(?:{re.escape(self.after_thinking)})?\s*"
        bare = self.choice and re.fullmatch(rf"{lead}{opening}(\S+?){re.escape(after)}", action)
        return [ToolCall(bare[1])] if bare else []

    def _before_stop(self, text: str) -> str:
        for stop in self.stop_texts:
            if text.rstrip().endswith(stop):
                return text.rstrip().removesuffix(stop)
        return text
