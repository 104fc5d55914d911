"""Write calls into a turn's text, for a template that describes their syntax but drops them.

Such a model was trained on turns whose content already held the reasoning block and the calls.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from probekit.core.records import Json, Message
from probekit.prompts.template import ANSWER, TOOL, USER, Template
from probekit.prompts.thinking import thinks
from probekit.turns.blocks import Thinking

RESULT_TAGS = ("<tool_response>", "</tool_response>")
CallWriter = Callable[[str, Json], str]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else _json(value)


def _hermes(name: str, arguments: Json) -> str:
    return f"<tool_call>\n{_json({'name': name, 'arguments': arguments})}\n</tool_call>"


def _qwen_xml(name: str, arguments: Json) -> str:
    pairs = (f"<parameter={k}>\n{_text(v)}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{''.join(pairs)}</function>\n</tool_call>"


def _glm(name: str, arguments: Json) -> str:
    pairs = (
        f"<arg_key>{k}</arg_key>\n<arg_value>{_text(v)}</arg_value>\n" for k, v in arguments.items()
    )
    return f"<tool_call>{name}\n{''.join(pairs)}</tool_call>"


def _llama(name: str, arguments: Json) -> str:
    return _json({"name": name, "parameters": arguments})


# How a prompt describes each syntax to the model.
_DESCRIPTIONS: dict[str, CallWriter] = {
    r"<function=.*<parameter=": _qwen_xml,
    r"<tool_call>.*<arg_key>": _glm,
    r"<tool_call>\s*\{.*arguments": _hermes,
    r'\{"name": function name, "parameters":': _llama,
}


@dataclass(frozen=True)
class InlineCalls:
    """Rewrites a conversation so that its content carries everything."""

    write_call: CallWriter
    block: Thinking | None
    """The block around an earlier turn's reasoning, or None where the model does not think."""
    tag_results: bool

    @property
    def notes(self) -> list[str]:
        notes = ["Calls are written into the turn's text, in the syntax that the prompt describes."]
        if self.tag_results:
            notes.append("Tool results stand in <tool_response> tags.")
        return notes

    def apply(self, messages: Sequence[Message]) -> list[Message]:
        turns: list[Message] = []
        for message in messages:
            if message["role"] == "assistant":
                turns.append({"role": "assistant", "content": "\n".join(self._parts(message))})
            elif message["role"] == "tool" and self.tag_results:
                result = f"{RESULT_TAGS[0]}\n{message['content']}\n{RESULT_TAGS[1]}"
                if turns and turns[-1]["role"] == "tool":  # parallel results share one turn
                    result = f"{turns.pop()['content']}\n{result}"
                turns.append(message | {"content": result})
            else:
                turns.append(message)
        return turns

    def _parts(self, message: Message) -> Iterator[str]:
        reasoning = message.get("reasoning_content") or ""
        if reasoning:  # An empty block would tell the model that it is not thinking.
            yield self.block.around(reasoning) if self.block else reasoning
        if message.get("content"):
            yield message["content"]
        for call in message.get("tool_calls") or ():
            yield self.write_call(call["function"]["name"], call["function"]["arguments"])


def find_inline_calls(template: Template, *, result_tags: bool) -> InlineCalls | None:
    """None if the prompt describes no syntax that probekit can write."""
    prompt = template.render([USER], [TOOL])
    for description, writer in _DESCRIPTIONS.items():
        if re.search(description, prompt, re.DOTALL):
            block = template.block if thinks(template) else None
            return InlineCalls(writer, block, result_tags and _lacks_result_tags(template))
    return None


def _lacks_result_tags(template: Template) -> bool:
    """Whether a result would pass for the user's words, although the model has tags for it."""
    result = USER | {"role": "tool", "tool_call_id": "one"}
    as_result, as_user = (template.render([USER, ANSWER, last]) for last in (result, USER))
    return as_result == as_user and all(map(template.has_token, RESULT_TAGS))
