"""A chat template, and what can be learnt about it by rendering small trial conversations."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from pydantic import JsonValue

from probekit.core.records import CalledFunction, Json, Message, Tool, message_call
from probekit.turns.blocks import THINKING, Thinking

TemplateArguments = dict[str, JsonValue]

PINNED_DATE = "2025-01-15"
PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content }}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
MARKUP = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
CONTINUED = "zqcontinuedzq"
"""Ends the text of an assistant message whose turn the next message goes on with."""
RESULT_TAGS = ("<tool_response>", "</tool_response>")
_TEXT_ENDS = ("<|endoftext|>", "<|end_of_text|>")
# OLMo 3's templates say this wherever their system turn lists no tools.
_NO_FUNCTIONS = r" ?You do not currently have access to any functions\. <functions></functions>"

# Only a macro shadows the function that transformers provides. The fields spell PINNED_DATE.
_PINNED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(
        f" | replace('%{code}', '{value}')"
        for code, value in {
            "Y": "2025", "y": "25", "m": "01", "d": "15", "-d": "15", "e": "15", "b": "Jan",
            "B": "January", "a": "Wed", "A": "Wednesday", "H": "12", "I": "12", "M": "00",
            "S": "00", "p": "PM", "F": PINNED_DATE, "T": "12:00:00", "Z": "UTC", "z": "+0000",
        }.items()
    )
    + " }}{% endmacro %}"
)  # fmt: skip

# The parts of trial conversations. Each text is one word, to be looked for in the render.
SYSTEM: Message = {"role": "system", "content": "probesystem"}
USER: Message = {"role": "user", "content": "probeuser"}
ANSWER: Message = {"role": "assistant", "content": "probeanswer"}
TOOL: Tool = {
    "type": "function",
    "function": {
        "name": "probetool",
        "description": "probedescription",
        "parameters": {
            "type": "object",
            "properties": {"probekey": {"type": "string", "description": "probeparameter"}},
            "required": ["probekey"],
        },
    },
}


class Unfit(Exception):
    """The template cannot do what was asked. The message completes "the template ..."."""


class Template:
    """Renders conversations, the same on any day.

    Without a ``source`` it is the model's own template, or else a plain one. ``arguments`` are
    passed to the template.
    """

    def __init__(
        self, tokenizer: Any, source: str | None, arguments: TemplateArguments | None = None
    ) -> None:
        self._tokenizer = tokenizer
        self.origin = "given"
        if source is None:
            self.origin, source = _default_source(tokenizer)
        self.source = source
        self.dated = "strftime_now" in source
        self.arguments = arguments or {}
        self.opens: Thinking | None = None
        """A reasoning block to open at the end of each prompt in which the template does not."""
        self._in_parts = self._in_fields = False
        if not self.carries(USER):
            # Templates of models that also see images read only content that is a list of parts.
            self._in_parts = True
            self._in_parts = self.carries(USER)
        if "function_calls" in source and "tool_calls" not in source:
            before, _, after = self.render([SYSTEM, USER]).partition(SYSTEM["content"])
            self._default_system = self.render([USER]).removeprefix(before).removesuffix(after)
            self._in_fields = True

    def having(
        self, arguments: TemplateArguments, opens: Thinking | None = None, source: str | None = None
    ) -> "Template":
        """A copy with these arguments in place of its own, and with another source if given."""
        template = Template(self._tokenizer, self.source if source is None else source, arguments)
        template.origin, template.opens = self.origin, opens
        return template

    def offering_tools(self) -> "Template":
        """The same template without its words that there are no tools, for prompts with some."""
        return self.having(self.arguments, self.opens, re.sub(_NO_FUNCTIONS, "", self.source))

    def render(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), *, generate: bool = True
    ) -> str:
        """The conversation's text, with the generation prompt if ``generate``. Raises `Unfit`."""
        try:
            turns: Sequence[Any] = messages
            if self._in_fields:
                turns = _with_function_fields(messages, tools, self._default_system)
            if self._in_parts:
                turns = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in turns]
            text: str = self._tokenizer.apply_chat_template(
                list(turns),
                tools=list(tools) or None,  # Llama takes an empty list for a list of tools.
                chat_template=_PINNED_CLOCK + self.source if self.dated else self.source,
                add_generation_prompt=generate,
                tokenize=False,
                **self.arguments,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise Unfit(f"raises {type(error).__name__}: {error!s:.200}") from error
        if CONTINUED in text:
            text = text.replace(CONTINUED + self.next_turn, "\n")
            if CONTINUED in text:
                raise Unfit("drops text beside a call")
        if not (generate and self.opens) or open_block(text):
            return text
        if text.rstrip().endswith(self.opens.closing):
            raise Unfit("closes the reasoning block although thinking is on")
        return text + self.opens.opening + self.opens.space

    @cached_property
    def block(self) -> Thinking | None:
        """The kind of reasoning block that the template knows."""
        return next((block for block in THINKING if block.opening in self.source), None)

    def has_token(self, marker: str) -> bool:
        return marker in self._tokenizer.get_added_vocab()

    def carries(self, *messages: Message) -> bool:
        """Whether the text of every message comes through."""
        try:
            text = self.render(messages)
        except Unfit:
            return False
        return all(message["content"] in text for message in messages)

    @cached_property
    def generation_prompt(self) -> str:
        asked = self.render([USER])
        return asked[shared_start(asked, self.render([USER], generate=False)) :]

    @cached_property
    def answer_frame(self) -> tuple[str, str]:
        """What stands between the generation prompt and an answer's text, and what follows it."""
        asked = self.render([USER])
        before, _, after = self.render([USER, ANSWER], generate=False).partition(ANSWER["content"])
        return before[len(asked) :] if before.startswith(asked) else "", after

    @cached_property
    def next_turn(self) -> str:
        """What ends the assistant's turn, and opens another of its own."""
        return self.answer_frame[1] + self.generation_prompt

    @cached_property
    def turn_ends(self) -> tuple[str, ...]:
        """The markers that follow a user's text and an assistant's."""
        text = self.render([USER, ANSWER, USER])
        after = f"(?:{USER['content']}|{ANSWER['content']})"
        return tuple(dict.fromkeys(re.findall(rf"{after}\s*({MARKUP})", text)))

    @cached_property
    def stop_texts(self) -> tuple[str, ...]:
        """The markers with which the model ends its turn."""
        closers = re.findall(MARKUP, self.answer_frame[1])[:1]
        if not closers:
            # With no closing marker, a turn ends where the next one starts.
            later = self.render([USER, ANSWER, USER]).partition(ANSWER["content"])[2]
            closers = re.findall(MARKUP, later)[:1]
        # A chat model's end-of-sequence token often closes a turn; a text's end stops it too.
        ends = [end for end in _TEXT_ENDS if self.has_token(end)]
        return tuple(dict.fromkeys(filter(None, [*closers, self._tokenizer.eos_token, *ends])))


def _default_source(tokenizer: Any) -> tuple[str, str]:
    """The origin and the text of the model's template, or of the plain one if it has none."""
    source = tokenizer.chat_template
    if isinstance(source, dict):
        source = source.get("tool_use") or source.get("default")
    if source:
        return "model", source
    bos = tokenizer.bos_token_id
    wants_bos = bos is not None and tokenizer.encode("a")[0] == bos
    return "plain", ("{{ bos_token }}" if wants_bos else "") + PLAIN_TEMPLATE


def _with_function_fields(
    messages: Sequence[Message], tools: Sequence[Tool], default_system: str
) -> list[Json]:
    """Rewrite a conversation for OLMo 3 Think, whose template ignores ``tools`` and ``tool_calls``.

    It takes ``functions`` and ``function_calls`` as finished text, and results from the role
    ``environment``.
    """
    turns: list[Json] = [dict(message) for message in messages]
    for turn in turns:
        if turn["role"] == "tool":
            turn["role"] = "environment"
        elif calls := turn.get("tool_calls"):
            turn["function_calls"] = "\n".join(_python_call(call["function"]) for call in calls)
    if tools:
        if turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": default_system})
        turns[0]["functions"] = json_text(list(tools))
    return turns


def _python_call(function: CalledFunction) -> str:
    arguments = (f"{key}={json_text(value)}" for key, value in function["arguments"].items())
    return f"{function['name']}({', '.join(arguments)})"


def json_text(value: object) -> str:
    """JSON as chat templates write it, with letters outside ASCII as they are."""
    return json.dumps(value, ensure_ascii=False)


def open_block(prompt: str) -> Thinking | None:
    """The reasoning block that a prompt ends by opening."""
    return next((block for block in THINKING if prompt.rstrip().endswith(block.opening)), None)


def trial_turn(**values: str) -> Message:
    """An assistant's turn that calls `TOOL` once for each call id, with that value."""
    calls = [message_call(id_, "probetool", {"probekey": value}) for id_, value in values.items()]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def atoms(text: str) -> list[str]:
    """Whole markers, whole words and single other characters: the units of comparing renders."""
    return re.findall(rf"{MARKUP}|\w+|.", text, re.DOTALL)


def shared_start(first: Sequence[str], second: Sequence[str]) -> int:
    """The length of the common start of two texts or lists."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(first), len(second)))
