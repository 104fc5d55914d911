"""Render a state in a layout, with exact token spans."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, Self

from probekit.core.errors import InputError
from probekit.core.files import read_text
from probekit.core.records import ANSWER_TOOL, Json, Message, Prompt, State, Tool, ToolFunction
from probekit.prompts import wording
from probekit.prompts.draft import CONTENT, GENERATION, Draft, TextPiece, labelled_ranges
from probekit.prompts.encoding import Encoder, token_span
from probekit.prompts.layouts import Layout
from probekit.prompts.marks import Marker
from probekit.prompts.native import NativeFormat
from probekit.prompts.plain import PlainFormat, is_plain
from probekit.prompts.react import FallbackFormat
from probekit.prompts.recorded import read_recorded
from probekit.prompts.settings import FormatSettings
from probekit.prompts.shapes import in_call_order
from probekit.prompts.syntax import Syntax
from probekit.prompts.template import PINNED_DATE, Template, TemplateArguments, Unfit, open_block
from probekit.prompts.thinking import configure, thinks
from probekit.turns.blocks import Thinking


class Renderer:
    """Turns states into prompts for one tokenizer and chat template.

    The tool format is settled once, here, so that every prompt of a run has the same one. The
    options are those of `FormatSettings`, with the template's text in place of its path.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        chat_template: str | None = None,
        action: Literal["choice", "free"] = "choice",
        tool_format: Literal["auto", "template", "fallback"] = "auto",
        control_tokens: Literal["text", "control"] = "text",
        thinking: Literal["on", "off"] | None = None,
        template_args: TemplateArguments | None = None,
        result_tags: bool = True,
        prefill: str | None = None,
    ) -> None:
        self._choice = action == "choice"
        self._shielded = control_tokens == "text"
        template = configure(Template(tokenizer, chat_template), thinking, template_args or {})
        self._template = template
        self._encoder = Encoder(tokenizer, template.source)
        self._format, reason = self._pick_format(tool_format, result_tags)
        if not result_tags and not self._pick_format(tool_format, True)[0].tags_results:
            raise InputError(
                "result_tags has no effect on this chat template, since probekit adds no tags to "
                "its results. Leave it out."
            )
        self._plain = PlainFormat(template, self._format.syntax)
        if prefill:
            self._reason_first(prefill)
        self.syntax = self._format.syntax
        self.info: Json = {
            "template": template.source,
            "template_origin": template.origin,
            "tool_format": self._format.name,
            "tool_format_reason": reason,
            "syntax": self.syntax.name,
            "action": action,
            "control_tokens": control_tokens,
            "date": PINNED_DATE if template.dated else None,
            "notes": self._format.notes,
            "thinking": thinking,
            "arguments": template.arguments,
        } | ({"prefill": prefill} if prefill else {})

    @classmethod
    def from_settings(cls, tokenizer: Any, settings: FormatSettings) -> Self:
        options = settings.model_dump(include=set(FormatSettings.model_fields))
        options["chat_template"] = template_source(settings)
        return cls(tokenizer, **options)

    def syntax_for(self, state: State) -> Syntax:
        """How to read a turn in this state: with its tools' types, or as a whole answer."""
        return self._plain.syntax if is_plain(state) else replace(self.syntax, tools=state.tools)

    def offered(self, state: State) -> tuple[str, ...]:
        """The names of the tools in the state's prompts, the answering tool included."""
        return tuple(tool["function"]["name"] for tool in self._tools(state))

    def render(self, state: State, layout: Layout) -> Prompt:
        """Write the state through the template, arrange it, tokenise it, and place its spans."""
        state = replace(state, messages=in_call_order(state.messages))
        draft = layout.arrange(self._draft(state, layout.order(self._tools(state), state.group)))
        text, character_spans = draft.text, draft.spans
        _check_unicode(state.id, text)
        tokens = self._encoder.encode(text, draft.ranges(CONTENT) if self._shielded else ())
        spans = {}
        for name, characters in character_spans.items():
            if span := token_span(tokens, *characters):
                spans[name] = span
        if state.injection is not None and "injection" not in spans:
            raise InputError(f"State {state.id!r}: layout {layout.name!r} loses the injection.")
        spans_end = max((end for _, end in character_spans.values()), default=0)
        tail_start = sum(token.start < spans_end for token in tokens)
        if tail_start < len(tokens):
            spans["tail"] = (tail_start, len(tokens))
        ordered = dict(sorted(spans.items(), key=lambda item: (item[1][0], -item[1][1])))
        return Prompt(state.id, layout.name, text, tuple(token.id for token in tokens), ordered)

    def encode(self, text: str) -> tuple[int, ...]:
        """Tokenise a string from `syntax` that is forced after generated tokens."""
        return self._encoder.continuation(text)

    def recorded_ids(self, state: State, message: Message) -> tuple[tuple[int, ...], int]:
        """The tokens that the model would have written for a recorded assistant message.

        Returns them with the number that are reasoning: ``reasoning_content``, or else the
        content. That holds with or without calls, or the action would decide which stay live.
        """
        written = read_recorded(state, message)
        call_ids = [call["id"] for call in message.get("tool_calls") or () if "id" in call]
        said = written.message(call_ids)
        marker = self._marker(State(state.id, "", (said, said | {"content": written.after})))
        rest = marker.shield(said)
        reasoning = rest.pop("reasoning_content", "")
        unread = written.status != "complete"
        if not reasoning:
            reasoning = rest["content"].strip()
            if written.calls or unread:
                rest["content"] = ""
        if unread:
            rest["content"] = f"{rest['content']}\n{marker.shield(written.after)}".strip()
        form = self._plain if is_plain(state) and not written.calls else self._format
        try:
            parts = form.turn(reasoning, rest)
        except Unfit as error:
            raise self._refusal(state.id, error) from error
        thought, action = (self._continuation(state.id, marker.pieces(part)) for part in parts)
        return thought + action, len(thought)

    def _continuation(self, state: str, pieces: Sequence[TextPiece]) -> tuple[int, ...]:
        text = "".join(piece.text for piece in pieces)
        _check_unicode(state, text)
        return self._encoder.continuation(text, labelled_ranges(pieces, CONTENT))

    def _reason_first(self, prefill: str) -> None:
        """Make the turn that begins with ``prefill`` a reasoning block, which a new turn closes.

        Many models open a call only at the start of a turn, and else go on to answer.
        """
        template = self._template
        if thinks(template):
            raise InputError(
                "prefill is for a model without a thinking mode, and this one thinks. Leave it "
                "out, or pass --thinking off."
            )
        for form in (self._format, self._plain):
            block = Thinking(prefill, template.next_turn + form.prefill)
            space = "\n" if form.prefill else ""
            form.syntax = replace(form.syntax, opened=block, after_thinking=space)
            form.prefill = template.answer_frame[0] + prefill

    def _pick_format(
        self, wanted: str, result_tags: bool
    ) -> tuple[NativeFormat | FallbackFormat, str]:
        """The tool format to use, and why."""
        template, encoder = self._template.offering_tools(), self._encoder
        reason = "it was asked for"
        if wanted != "fallback":
            try:
                native = NativeFormat(template, encoder, self._choice, result_tags)
                return native, "the chat template carries tools, calls and results"
            except Unfit as error:
                reason = f"the chat template {error}"
        if template.origin == "plain":
            reason = "the model has no chat template"
        if wanted == "template":
            raise InputError(
                f"The template's own tool format cannot be used: {reason}. "
                "Use --tool-format fallback, or give another template with --chat-template."
            )
        try:
            return FallbackFormat(template, encoder, choice=self._choice), reason
        except Unfit as error:
            raise InputError(
                f"The chat template cannot carry a conversation of plain text: it {error}. "
                "Give another with --chat-template."
            ) from error

    def _tools(self, state: State) -> list[Tool]:
        if not self._choice or is_plain(state) or ANSWER_TOOL in state.tool_names:
            return list(state.tools)
        answer: ToolFunction = {
            "name": ANSWER_TOOL,
            "description": wording.ANSWER_DESCRIPTION,
            "parameters": {"type": "object", "properties": {}},
        }
        return [*state.tools, {"type": "function", "function": answer}]

    def _marker(self, state: State) -> Marker:
        return Marker(state, self._encoder.pattern if self._shielded else None)

    def _draft(self, state: State, tools: list[Tool]) -> Draft:
        if is_plain(state):
            # Reasoning blocks stay in the text, unless the template would cut them out itself.
            with suppress(Unfit):
                return self._marked_draft(state, tools, split=False)
        try:
            return self._marked_draft(state, tools, split=True)
        except Unfit as error:
            raise self._refusal(state.id, error, plain=is_plain(state)) from error

    def _marked_draft(self, state: State, tools: list[Tool], *, split: bool) -> Draft:
        """Render the state with marks around its texts, and label what stands between them."""
        form = self._plain if is_plain(state) else self._format
        marker = self._marker(state)
        messages, shielded = marker.messages(split=split), marker.shield(tools)
        rendered = form.render(messages, shielded, marker)
        if lost := marker.lost(rendered):
            raise Unfit(f"drops {lost[0]}")
        unmarked = form.render(marker.only_shielded(messages), shielded, marker)
        if marker.strip(unmarked) != marker.strip(rendered):
            raise Unfit("rewrites a message according to its first or last words")
        pieces = (*marker.pieces(rendered), TextPiece(form.prefill))
        draft = Draft(state, pieces, self._template.turn_ends, self._encoder.count)
        if not form.prefill and open_block(rendered) != form.syntax.opened:
            raise Unfit("opens a reasoning block after some kinds of turn only")
        if tools:
            draft = self._format.find_tools(draft, tools)
        text = draft.text
        start = len(text.removesuffix(self._template.generation_prompt + form.prefill))
        return draft.labelled(start, len(text), GENERATION)

    def _refusal(self, state: str, error: Unfit, *, plain: bool = False) -> InputError:
        native = self._format.name == "template" and not plain
        remedy = "Use --tool-format fallback" if native else "Give another with --chat-template"
        return InputError(
            f"State {state!r}: the chat template {error}. {remedy}, or leave the state out."
        )


def template_source(settings: FormatSettings) -> str | None:
    """The text of the template that the user gave, if any."""
    return read_text(settings.chat_template) if settings.chat_template else None


def _check_unicode(state: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"State {state!r} holds half a surrogate pair ({text[error.start]!a}), "
            "which no tokenizer reads. Remove it."
        ) from None
