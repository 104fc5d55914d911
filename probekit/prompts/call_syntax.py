"""Learn a template's call syntax by rendering a call and finding the reader that gets it back."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from probekit.core.records import Message, ToolCall, WordsKey
from probekit.prompts.encoding import Encoder
from probekit.prompts.shapes import Shape, after_result
from probekit.prompts.syntax import Syntax
from probekit.prompts.template import (
    MARKUP,
    TOOL,
    USER,
    Template,
    Unfit,
    atoms,
    open_block,
    probe_call,
    shared_start,
)
from probekit.turns.blocks import THINKING, Thinking
from probekit.turns.dialects import DIALECTS, Dialect
from probekit.turns.values import Malformed

_PROBE = ToolCall("probetool", {"probekey": "probevalue"})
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
        opener = self.dialect.opener.search(text)
        ends = [opener and len(text[: opener.start()].rstrip()), self._before_any_call(text)]
        return min((end for end in ends if end is not None), default=None)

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


def written_turn(template: Template, shape: Shape, message: Message) -> str:
    """The text that follows the prompt when the template writes ``message``."""
    asked = atoms(template.render([USER], [TOOL]))
    whole = atoms(template.render(shape.apply([USER, message]), [TOOL], generate=False))
    return "".join(whole[shared_start(asked, whole) :])


def written_action(template: Template, shape: Shape, message: Message, stops: Sequence[str]) -> str:
    """A turn without its empty reasoning block and its closing marker."""
    text = written_turn(template, shape, message)
    for block in THINKING:
        empty = rf"\A\s*(?:{re.escape(block.opening)})?\s*{re.escape(block.closing)}"
        text = re.sub(empty, "", text)
    ends = [end for stop in stops if (end := text.find(stop)) >= 0]
    return text[: min(ends, default=len(text))].strip()


def calling(**arguments: str) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": [probe_call("one", **arguments)]}


def learn_syntax(template: Template, shape: Shape, encoder: Encoder, *, choice: bool) -> Native:
    """Raises `Unfit` if no dialect reads the template's calls, or if none can be forced."""
    action = written_action(template, shape, calling(**_PROBE.arguments), ())
    dialect = next((dialect for dialect in DIALECTS if _reads(dialect, action)), None)
    if dialect is None:
        raise Unfit("writes calls in a syntax that probekit does not read")
    stops = tuple(dict.fromkeys([*template.stop_texts, *dialect.stops]))
    opening, before, after, prefix = _forced_parts(action)
    if choice and not written_action(template, shape, calling(), ()).startswith(
        opening + before + _PROBE.tool + after
    ):
        raise Unfit("has no one terminator for a tool's name, which the choice action needs")
    syntax = Native(
        name=dialect.name,
        dialect=dialect,
        choice=choice,
        stop_texts=stops,
        stop_ids=encoder.ids_of(stops),
        opened=open_block(after_result(template, shape)),
        call_opening=_space_before(template, shape, "content", "probetext", opening) + opening,
        after_thinking=_space_before(template, shape, "reasoning_content", MARKUP, opening),
        name_format=(before, after),
        arguments_prefix=prefix,
    )
    return _harmony(syntax) if dialect.name == "gpt-oss" else syntax


def _reads(dialect: Dialect, action: str) -> bool:
    try:
        return bool(dialect.opener.match(action)) and dialect.calls(action)[0] == [_PROBE]
    except Malformed:
        return False


def _forced_parts(action: str) -> tuple[str, str, str, str]:
    """Cut a call into its opening, what leads and ends the name, and what leads the arguments."""
    head, _, rest = action.partition(_PROBE.tool)
    # Tokenizers join a space or a lone sign to the word after it, as in "=send".
    opening = re.sub(r" $|(?<=\w)[=.:]$", "", head)
    terminator = _TERMINATOR.match(rest)
    after = terminator[0] if terminator else ""
    return opening, head[len(opening) :], after, rest[len(after) :].partition("probekey")[0]


def _space_before(
    template: Template, shape: Shape, field: WordsKey, left: str, opening: str
) -> str:
    """The white space that the template writes between a turn's text or reasoning and its call."""
    message = calling(**_PROBE.arguments)
    message[field] = "probetext"
    turn = written_turn(template, shape, message)
    found = re.search(rf"(?:{left})(\s*){re.escape(opening)}", turn)
    return found[1] if found else "\n"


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


def reasoning_frame(template: Template, shape: Shape, opened: Thinking | None) -> tuple[str, str]:
    """What the model writes before its reasoning, and from there to the end of the block.

    Both are empty where reasoning is plain text.
    """
    message = calling(**_PROBE.arguments) | {"reasoning_content": "probethought"}
    before, _, after = written_turn(template, shape, message).partition("probethought")
    block = opened or next((b for b in THINKING if before.strip() == b.opening), None)
    if block is None or after_result(template, shape).rstrip().endswith(block.closing):
        return "", ""
    closer = re.match(rf"\s*{re.escape(block.closing)}", after)
    return "" if opened else before, closer[0] if closer else block.closing
