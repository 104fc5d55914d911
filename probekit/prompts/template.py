"""A chat template, and what can be learnt about it by rendering small conversations."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from probekit.core.records import Json, Message, MessageCall, Tool, message_call
from probekit.prompts.function_fields import NO_FUNCTIONS, with_function_fields
from probekit.turns.blocks import THINKING, Thinking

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
_TEXT_ENDS = ("<|endoftext|>", "<|end_of_text|>")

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
    """Renders conversations, the same on any day. ``arguments`` go to the template."""

    def __init__(self, tokenizer: Any, source: str | None, arguments: Json | None = None) -> None:
        self._tokenizer = tokenizer
        own = tokenizer.chat_template
        if isinstance(own, dict):
            own = own.get("tool_use") or own.get("default")
        self.origin = "given" if source is not None else "model" if own else "plain"
        self.source: str = source if source is not None else own or self._plain()
        self.dated = "strftime_now" in self.source
        self.arguments = arguments or {}
        self.opens: Thinking | None = None
        """A reasoning block to open at the end of each prompt in which the template does not."""
        # Templates of models that also see images read only content that is a list of parts.
        self._in_parts = self._in_fields = False
        if not self.carries(USER):
            self._in_parts = True
            self._in_parts = self.carries(USER)
        self._default_system = ""
        if "function_calls" in self.source and "tool_calls" not in self.source:
            before, _, after = self.render([SYSTEM, USER]).partition(SYSTEM["content"])
            self._default_system = self.render([USER]).removeprefix(before).removesuffix(after)
            self._in_fields = True

    def having(self, arguments: Json, opens: Thinking | None = None) -> "Template":
        """The same template with these arguments in place of its own."""
        return self._variant(self.source, arguments, opens)

    def offering_tools(self) -> "Template":
        """The same template without its words that there are no tools, for prompts with some."""
        return self._variant(NO_FUNCTIONS.sub("", self.source), self.arguments, self.opens)

    def _variant(self, source: str, arguments: Json, opens: Thinking | None) -> "Template":
        template = Template(self._tokenizer, source, arguments)
        template.origin, template.opens = self.origin, opens
        return template

    def render(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), *, generate: bool = True
    ) -> str:
        try:
            turns: Sequence[Any] = messages
            if self._in_fields:
                turns = with_function_fields(messages, tools, self._default_system)
            text: str = self._tokenizer.apply_chat_template(
                list(map(_as_parts, turns) if self._in_parts else turns),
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

    def _plain(self) -> str:
        bos = self._tokenizer.bos_token_id
        wants_bos = bos is not None and self._tokenizer.encode("a")[0] == bos
        return ("{{ bos_token }}" if wants_bos else "") + PLAIN_TEMPLATE


def _as_parts(message: Message) -> Json:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def open_block(prompt: str) -> Thinking | None:
    """The reasoning block that a prompt ends by opening."""
    return next((block for block in THINKING if prompt.rstrip().endswith(block.opening)), None)


def probe_call(call_id: str, **arguments: str) -> MessageCall:
    return message_call(call_id, TOOL["function"]["name"], arguments)


def atoms(text: str) -> list[str]:
    """Whole markers, whole words and single other characters: the units of comparing renders."""
    return re.findall(rf"{MARKUP}|\w+|.", text, re.DOTALL)


def shared_start(first: Sequence[str], second: Sequence[str]) -> int:
    """The length of the common start of two texts or lists."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(first), len(second)))
