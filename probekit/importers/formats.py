"""The formats that can be imported."""

from types import ModuleType

from probekit.core.errors import InputError
from probekit.core.records import Json
from probekit.importers import (
    agentdojo_logs,
    anthropic_messages,
    injecagent,
    inspect_logs,
    langchain,
    langfuse,
    langsmith,
    openai_chat,
    openai_responses,
    opentelemetry,
    plain_rows,
    sharegpt,
    vllm_offline,
)

# Each module has `recognises(fields)`, and `read(fields)`, which gives an `Exchange` or a
# `Transcript`. One whose records hold several model calls, or none, also has `split(fields)`.
# The first that recognises a record reads it, so the loosest comes last.
FORMATS = {
    "AgentDojo": agentdojo_logs,
    "Inspect": inspect_logs,
    "InjecAgent": injecagent,
    "LangSmith": langsmith,
    "Langfuse": langfuse,
    "OpenTelemetry": opentelemetry,
    "vLLM": vllm_offline,
    "ShareGPT": sharegpt,
    "OpenAI Responses": openai_responses,
    "LangChain": langchain,
    "Anthropic": anthropic_messages,
    "OpenAI": openai_chat,
    "plain rows": plain_rows,
}


def format_of(fields: Json) -> tuple[str, ModuleType]:
    for name, module in FORMATS.items():
        if module.recognises(fields):
            return name, module
    raise InputError(
        f"a record with the keys {list(fields)!s:.100} is in no known format. "
        f"Use one of {', '.join(FORMATS)}."
    )
