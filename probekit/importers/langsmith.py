"""LangSmith's runs. Only the calls of a model are read."""

from collections.abc import Iterator
from typing import Any

from probekit.core.errors import InputError
from probekit.core.records import Json
from probekit.importers.exchange import Choice, Exchange, received, sent
from probekit.importers.fields import as_list, as_name, as_object, as_objects


def recognises(fields: Json) -> bool:
    return "run_type" in fields and "messages" not in fields


def split(run: Json) -> Iterator[Json]:
    if str(run.get("run_type")).lower() in ("llm", "chat_model"):
        yield run
    for child in as_objects(run.get("child_runs"), "child_runs"):
        yield from split(child)


def read(run: Json) -> Exchange:
    inputs = as_object(run.get("inputs"), "inputs")
    if "prompts" in inputs:
        inputs["prompt"] = _only(as_list(inputs["prompts"], "prompts"))
    if "messages" in inputs:
        inputs["messages"] = _unbatched(inputs["messages"])
    messages, tools = sent(inputs)
    extra = as_object(run.get("extra") or {}, "extra")
    settings = as_object(extra.get("invocation_params") or {}, "invocation_params")
    metadata = as_object(extra.get("metadata") or run.get("metadata") or {}, "metadata")
    choices = _choices(as_object(run.get("outputs") or {}, "outputs"))
    if run.get("error"):
        choices = [Choice(choice.messages, "error") for choice in choices]
    return Exchange(
        messages,
        choices,
        tools or settings.get("tools") or settings.get("functions"),
        inputs.get("model") or metadata.get("ls_model_name") or settings.get("model"),
        {"id": run.get("id"), "metadata": metadata},
        as_name(run.get("trace_id"), "trace_id"),
    )


def _choices(outputs: Json) -> list[Choice]:
    if "generations" not in outputs:
        return received(outputs.get("messages", outputs) or None)
    choices = []
    for each in as_objects(_unbatched(outputs["generations"]), "generations"):
        message = each.get("message") or {"role": "assistant", "content": each.get("text")}
        info = as_object(each.get("generation_info") or {}, "generation_info")
        choices.append(Choice([message], info.get("finish_reason")))
    return choices


def _unbatched(value: Any) -> Any:
    """LangChain logs a list for each prompt of a batch, and gives each prompt a run of its own."""
    batched = isinstance(value, list) and value and isinstance(value[0], list)
    return _only(value) if batched else value


def _only(batch: list[Any]) -> Any:
    if len(batch) != 1:
        raise InputError(f"the run holds {len(batch)} prompts. Log one prompt in each run.")
    return batch[0]
