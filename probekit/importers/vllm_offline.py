"""vLLM's offline ``RequestOutput``: a prompt as the template rendered it, and its completions."""

import re

from probekit.core.errors import InputError
from probekit.core.records import Json
from probekit.importers.exchange import Choice, Exchange, others
from probekit.importers.fields import as_name, as_objects, as_text, label_of, wrong_kind
from probekit.turns.blocks import THINKING

# Each family's header of a turn, which names the role, and its end of a turn.
_TEMPLATES = (
    (r"<\|im_start\|>(\w+)(?:\n|<\|im_sep\|>|\Z)", r"<\|im_end\|>"),
    (r"<\|start_header_id\|>(\w+)<\|end_header_id\|>\n{0,2}", r"<\|eo[tm]_id\|>"),
    (r"<start_of_turn>(\w+)\n?", r"<end_of_turn>"),
)
_ROLES = {"model": "assistant", "ipython": "tool"}
_BEGINNINGS = ("", "<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>")
_CONTROL = re.compile(r"<[|\uff5c][^<>\s]{1,40}>|\[INST\]")
_OWN = ("prompt", "outputs", "request_id", "finished", "metrics", "lora_request")
_OWN_STARTS = ("prompt_", "encoder_", "num_cached", "kv_transfer", "multi_modal")


def recognises(fields: Json) -> bool:
    return "prompt" in fields and "outputs" in fields and "messages" not in fields


def read(fields: Json) -> Exchange:
    if not isinstance(fields["prompt"], str):
        raise wrong_kind("the prompt", "text", fields["prompt"])
    messages, begun = conversation_of(fields["prompt"])
    choices = []
    for output in as_objects(fields["outputs"], "outputs"):
        text = as_text(output.get("text"), "an output's text")
        for _, end in _TEMPLATES:
            text = re.sub(rf"{end}\s*\Z", "", text)
        # vLLM gives no reason while a completion is still running.
        reason = output.get("finish_reason", "stop") or "unfinished"
        message = {"role": "assistant", "content": begun + text}
        choices.append(Choice([message], reason, label_of(output)))
    labels = {k: v for k, v in others(fields, *_OWN).items() if not k.startswith(_OWN_STARTS)}
    name = as_name(fields.get("request_id"), "request_id")
    return Exchange(messages, choices, None, fields.get("model"), {"id": name} | labels)


def conversation_of(prompt: str) -> tuple[list[Json], str]:
    """The messages that a prompt spells out, and the reasoning block that it opens, if any."""
    for header, end in _TEMPLATES:
        before, *pieces = re.split(header, prompt)
        if pieces and before.strip() in _BEGINNINGS:
            return _turns(list(zip(pieces[::2], pieces[1::2], strict=True)), end)
    if found := _CONTROL.search(prompt):
        raise InputError(
            f"its prompt holds {found[0]!r}, of a chat template that cannot be read back. "
            "Save the messages, with the reply, in place of the prompt."
        )
    return [{"role": "user", "content": prompt}], ""


def _turns(turns: list[tuple[str, str]], end: str) -> tuple[list[Json], str]:
    *closed, (last_role, begun) = turns
    messages = []
    for role, body in closed:
        content, *after = re.split(end, body)
        if len(after) != 1 or after[0].strip():
            raise InputError("a turn of its prompt does not end just once. Save the messages.")
        messages.append({"role": _ROLES.get(role, role), "content": content})
    bare = "".join(begun.split())
    opened = any(bare == block.opening for block in THINKING)
    empty = not bare or any(bare == block.opening + block.closing for block in THINKING)
    if _ROLES.get(last_role, last_role) != "assistant" or not (opened or empty):
        raise InputError(
            "its prompt does not end where the agent's turn begins. Save the messages."
        )
    return messages, begun if opened else ""
