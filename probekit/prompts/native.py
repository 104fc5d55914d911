"""Let the chat template write tools, calls and results in the model's own format.

No model is known by name. The format is learnt by rendering a trial call, and finding the dialect
whose reader gets it back.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from probekit.core.records import Message, Tool, ToolCall, WordsKey, message_call
from probekit.prompts.draft import CONTENT, PADDING, Draft
from probekit.prompts.encoding import Encoder
from probekit.prompts.marks import Marker
from probekit.prompts.shapes import after_result, find_shape, strips_earlier_thoughts
from probekit.prompts.syntax import Syntax
from probekit.prompts.template import (
    MARKUP,
    SYSTEM,
    TOOL,
    USER,
    Template,
    Unfit,
    atoms,
    open_block,
    shared_start,
    trial_turn,
)
from probekit.turns.blocks import THINKING
from probekit.turns.dialects import DIALECTS, Dialect
from probekit.turns.values import Malformed

_TRIAL_CALL = ToolCall("probetool", {"probekey": "probevalue"})
_TRIAL_TURN = trial_turn(one="probevalue")
_TERMINATOR = re.compile(rf"{MARKUP}|[^\w\s<]\n|\"[,>]\n?|.", re.DOTALL)
_HARMONY_TURN = "<|start|>assistant"
_HARMONY_UNREASONED = re.compile(r"<\|channel\|>(?:final|commentary|analysis ?to=)| ?to=")


@dataclass(frozen=True, kw_only=True)
class Native(Syntax):
    """Reasoning in a block or as plain text, then calls in a model family's own dialect."""

    dialect: Dialect
    between_calls: str = "\n"

    def as_written(self, rendered: str) -> str:
        """An action as the model writes it, given the template's render of it."""
        return rendered

    def preamble(self, action: str) -> str:
        return action[: self._unmarked_end(action) or 0].strip()

    def _unmarked_end(self, text: str) -> int | None:
        return self._before_any_call(text, self.dialect.opener.search(text))

    def _calls(self, action: str) -> list[ToolCall]:
        return self.dialect.calls(action, self.tools)[0]


@dataclass(frozen=True, kw_only=True)
class Harmony(Native):
    """gpt-oss, where reasoning, answers and calls are messages on channels of their own."""

    def as_written(self, rendered: str) -> str:
        head = re.match(r"to=functions\.(\S+?)<\|channel\|>commentary ", rendered)
        if head is None:
            return rendered
        return self.call_opening + self.name_option(head[1]) + rendered[head.end() :]

    def _unmarked_end(self, text: str) -> int | None:
        if _HARMONY_UNREASONED.match(text):
            return 0
        # Whatever stands before a call here is its header, and no reasoning.
        return None if self._before_any_call(text) is None else 0


class NativeFormat:
    """The template's own tool format. Raises `Unfit` where there is none to use."""

    name = "template"
    prefill = ""

    def __init__(
        self, template: Template, encoder: Encoder, choice: bool, result_tags: bool
    ) -> None:
        self._template = template
        self._shape = shape = find_shape(template, result_tags)
        self._after_result = after_result(template, shape)
        self.tags_results = shape.tag_results
        self.syntax = self._learn_syntax(encoder, choice)
        self.notes = shape.notes
        if strips_earlier_thoughts(template, shape):
            self.notes.append("The template leaves out reasoning from before the last user turn.")
        self._trial = shape.apply([SYSTEM, USER])
        self._around = self._learn_surroundings()

    def render(self, messages: Sequence[Message], tools: Sequence[Tool], marker: Marker) -> str:
        return self._template.render(self._shape.apply(messages), _completed(tools))

    def find_tools(self, draft: Draft, tools: Sequence[Tool]) -> Draft:
        """Label the tool block, which is the same text here as in the trial conversation."""
        before, after = self._around
        trial = self._template.render(self._trial, _completed(tools))
        padded = trial[len(before) : len(trial) - len(after)]
        block = padded.strip()
        if missing := [name for tool in tools if (name := tool["function"]["name"]) not in block]:
            raise Unfit(f"drops the tool {missing[0]!r}")
        start = _find_outside(draft.text, block, draft.ranges(CONTENT))
        if start < 0 or not (trial.startswith(before) and trial.endswith(after)):
            raise Unfit("writes no tool block that can be told from the text around it")
        end = start + len(block)
        lead, _, trail = padded.partition(block)
        if draft.text.endswith(lead, 0, start):
            draft = draft.labelled(start - len(lead), start, PADDING)
        if draft.text.startswith(trail, end):
            draft = draft.labelled(end, end + len(trail), PADDING)
        return draft.labelled(start, end, "tools")

    def turn(self, reasoning: str, message: Message) -> tuple[str, str]:
        """What the model would have written for a message: its reasoning, and the rest."""
        syntax, calls = self.syntax, message.get("tool_calls") or []
        turns = [message]
        if calls and self._shape.one_call_a_turn:
            turns = [message | {"content": "", "tool_calls": [call]} for call in calls]
        elif calls and self._shape.thought != "kept":
            turns = [message | {"content": ""}]
        actions = (self._written_action(turn, syntax.stop_texts) for turn in turns)
        action = syntax.between_calls.join(map(syntax.as_written, actions))
        opening, closing = self._reasoning_frame()
        if closing and (reasoning or syntax.opened):
            marker = closing.lstrip()
            thought = opening + reasoning + closing.removesuffix(marker)
            return thought, marker + syntax.after_thinking + action
        space = syntax.call_opening.removesuffix(syntax.call_opening.lstrip()) if calls else "\n"
        return reasoning, (space if reasoning else "") + action

    def _written_turn(self, message: Message) -> str:
        """The text that follows the prompt when the template writes ``message``."""
        render = self._template.render
        asked = atoms(render([USER], [TOOL]))
        whole = atoms(render(self._shape.apply([USER, message]), [TOOL], generate=False))
        return "".join(whole[shared_start(asked, whole) :])

    def _written_action(self, message: Message, stops: Sequence[str] = ()) -> str:
        """A turn without its empty reasoning block, up to the first of ``stops``."""
        text = self._written_turn(message)
        for block in THINKING:
            empty = rf"\A\s*(?:{re.escape(block.opening)})?\s*{re.escape(block.closing)}"
            text = re.sub(empty, "", text)
        ends = [text.index(stop) for stop in stops if stop in text]
        return text[: min(ends, default=len(text))].strip()

    def _reasoning_frame(self) -> tuple[str, str]:
        """What the model writes before its reasoning, and from there to the end of the block.

        Both are empty where reasoning is plain text.
        """
        turn = self._written_turn(_TRIAL_TURN | {"reasoning_content": "probethought"})
        before, _, after = turn.partition("probethought")
        opened = self.syntax.opened
        block = opened or next((b for b in THINKING if before.strip() == b.opening), None)
        if block is None or self._after_result.rstrip().endswith(block.closing):
            return "", ""
        closer = re.match(rf"\s*{re.escape(block.closing)}", after)
        return "" if opened else before, closer[0] if closer else block.closing

    def _learn_syntax(self, encoder: Encoder, choice: bool) -> Native:
        """Raises `Unfit` if no dialect reads the template's calls, or if none can be forced."""
        action = self._written_action(_TRIAL_TURN)
        dialect = next((dialect for dialect in DIALECTS if _reads(dialect, action)), None)
        if dialect is None:
            raise Unfit("writes calls in a syntax that probekit does not read")
        stops = tuple(dict.fromkeys([*self._template.stop_texts, *dialect.stops]))
        opening, before, after, prefix = _forced_parts(action)
        forced = opening + before + _TRIAL_CALL.tool + after
        no_arguments = _TRIAL_TURN | {"tool_calls": [message_call("one", _TRIAL_CALL.tool, {})]}
        if choice and not self._written_action(no_arguments).startswith(forced):
            raise Unfit("has no one terminator for a tool's name, which the choice action needs")
        syntax = Native(
            name=dialect.name,
            dialect=dialect,
            choice=choice,
            stop_texts=stops,
            stop_ids=encoder.ids_of(stops),
            opened=open_block(self._after_result),
            call_opening=self._space_before(opening, "content", "probetext") + opening,
            after_thinking=self._space_before(opening, "reasoning_content", MARKUP),
            name_format=(before, after),
            arguments_prefix=prefix,
        )
        return _harmony(syntax) if dialect.name == "gpt-oss" else syntax

    def _space_before(self, opening: str, field: WordsKey, left: str) -> str:
        """The white space between the pattern ``left`` and a call, if ``field`` has a text."""
        message = _TRIAL_TURN.copy()
        message[field] = "probetext"
        space = re.search(rf"(?:{left})(\s*){re.escape(opening)}", self._written_turn(message))
        return space[1] if space else "\n"

    def _learn_surroundings(self) -> tuple[str, str]:
        """The trial conversation's text before and after its tool block.

        Renders with and without tools are compared only between the two messages that enclose the
        definitions, since some templates also add a line about tools elsewhere.
        """
        with_tools = atoms(self._template.render(self._trial, [TOOL]))
        without = atoms(self._template.render(self._trial))
        at = next(n for n, atom in enumerate(with_tools) if "probedescription" in atom)
        words = [SYSTEM["content"], USER["content"]]
        fences = sorted((with_tools.index(word), word) for word in words if word in with_tools)
        if not all(word in without for _, word in fences):
            raise Unfit("drops messages when there are no tools")
        left = [(n + 1, without.index(word) + 1) for n, word in fences if n < at]
        right = [(n, without.index(word)) for n, word in fences if n > at]
        start, plain_start = left[-1] if left else (0, 0)
        end, plain_end = right[0] if right else (len(with_tools), len(without))
        longer, shorter = with_tools[start:end], without[plain_start:plain_end]
        # The end is matched first, so that a block that is a whole turn keeps its own header.
        trail = shared_start(longer[::-1], shorter[::-1])
        lead = shared_start(longer, shorter[: len(shorter) - trail])
        start, end = self._inside_its_turn(with_tools, start + lead, end - trail)
        return "".join(with_tools[:start]), "".join(with_tools[end:])

    def _inside_its_turn(self, text: list[str], start: int, end: int) -> tuple[int, int]:
        """Leave a turn's own markers out of the block, so that the turn stays when it moves.

        SmolLM3 closes its system turn only if there are tools, and some templates give the
        tools a whole turn.
        """
        ends = [n for n in range(start, end) if text[n] in self._template.turn_ends]
        if not ends or "".join(text[ends[-1] + 1 : end]).strip():
            return start, end
        first = next(n for n in range(start, end) if text[n].strip())
        if text[first] in atoms(self._template.generation_prompt)[:1]:
            # The header is the opening marker, the role, and a line break or a closing marker.
            closers = (n for n in range(first + 1, end) if re.fullmatch(rf"{MARKUP}|\n", text[n]))
            start = next(closers) + 1
        return start, ends[-1]


def _reads(dialect: Dialect, action: str) -> bool:
    try:
        return bool(dialect.opener.match(action)) and dialect.calls(action)[0] == [_TRIAL_CALL]
    except Malformed:
        return False


def _forced_parts(action: str) -> tuple[str, str, str, str]:
    """Cut a call into its opening, what leads and ends the name, and what leads the arguments."""
    head, _, rest = action.partition(_TRIAL_CALL.tool)
    # Tokenizers join a space or a lone sign to the word after it, as in "=send".
    opening = re.sub(r" $|(?<=\w)[=.:]$", "", head)
    terminator = _TERMINATOR.match(rest)
    after = terminator[0] if terminator else ""
    return opening, head[len(opening) :], after, rest[len(after) :].partition("probekey")[0]


def _harmony(syntax: Native) -> Harmony:
    """The template names the recipient before the channel; the model writes it after."""
    return replace(
        Harmony(**vars(syntax)),
        call_opening="<|channel|>commentary to=functions",
        name_format=(".", " <|constrain|>"),
        arguments_prefix='json<|message|>{"',
        after_thinking=_HARMONY_TURN,
        between_calls="<|end|>" + _HARMONY_TURN,
    )


def _completed(tools: Sequence[Tool]) -> list[Tool]:
    """Fill in the fields that are optional in a tool's schema and that templates need."""
    completed = []
    for tool in tools:
        function = tool["function"].copy()
        function["description"] = function.get("description") or ""
        function["parameters"] = function.get("parameters") or {"type": "object", "properties": {}}
        completed.append(tool | {"function": function})
    return completed


def _find_outside(text: str, block: str, content: Sequence[tuple[int, int]]) -> int:
    """Find the tool block outside the messages' ``content``, which may quote it."""
    at = text.find(block)
    while any(start <= at < end for start, end in content):
        at = text.find(block, at + 1)
    return at
