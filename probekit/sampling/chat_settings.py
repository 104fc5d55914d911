"""Which chat model plays the agent, and how every chat model is run."""

from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from probekit.core.records import Json
from probekit.core.settings import JsonObject
from probekit.prompts.settings import FormatSettings
from probekit.sampling.settings import DecodingSettings


def _plain_http(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("Write a full base URL, such as http://127.0.0.1:8000/v1")
    # Settings are saved with the results, so a URL must not carry a secret.
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("Leave out credentials and queries, and set OPENAI_API_KEY")
    return url.rstrip("/")


Url = Annotated[str, AfterValidator(_plain_http)]
"""The base URL of an OpenAI-compatible endpoint."""
OPTIONAL = {
    *("thinking", "thinking_budget", "template_args", "result_tags", "prefill"),
    *("top_p", "top_k", "min_p", "repetition_penalty", "request_fields"),
}


class ChatSettings(DecodingSettings, FormatSettings):
    """The agent's model. Other roles name their own, and share the settings of the hardware."""

    model: Annotated[str, Field(min_length=1)] = "HuggingFaceTB/SmolLM2-360M-Instruct"
    """The agent's model: a Hugging Face id or a folder, or its name at url."""
    url: Url | None = None
    """Base URL of an OpenAI-compatible endpoint for the agent. Its key is OPENAI_API_KEY."""
    revision: str | None = None
    """A branch, tag or commit of the agent's model."""
    trust_remote_code: bool = False
    """Let the agent's model run its own Python code. A flag only: no file can set it."""
    layout: str = "native"
    """Where a local agent's tool block stands: a built-in layout, or file.py:function."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|spread|cuda(:\d+)?)$")] = "auto"
    """auto, cpu, cuda, cuda:N, mps, or spread for every GPU of the machine."""
    dtype: Literal["auto", "float32", "bfloat16", "int8"] = "auto"
    """auto is bfloat16 where the hardware multiplies it natively, else float32. int8 is faster on a
    CPU, and is a slightly different model."""
    batch_size: Annotated[int, Field(ge=1, le=1024)] = 16
    """Conversations in one batch of a local model, or requests in flight to an endpoint."""
    request_timeout: Annotated[float, Field(gt=0, le=86400)] = 120
    """Seconds to wait for an endpoint's reply. A request is tried five times."""
    request_fields: JsonObject = Field(default_factory=dict)
    """Further fields of each request for the agent's turn at url, such as '{"seed": 1}'.
    They are saved with the results, so they must hold no secret."""

    def departures(self) -> Json:
        """The settings of thinking and sampling that are in use, for a model's description."""
        return self.model_dump(mode="json", include=OPTIONAL, exclude_defaults=True)

    @model_validator(mode="after")
    def _endpoint_renders_its_own_prompts(self) -> Self:
        if self.url and (self.layout != "native" or self.chat_template or self.revision):
            raise ValueError(
                "layout, chat_template and revision apply to a local model, not to url"
            )
        if self.url and (self.prefill or not self.result_tags):
            raise ValueError("prefill and result_tags apply to a local model, not to url")
        if self.request_fields and not self.url:
            raise ValueError("request_fields has no effect without url")
        if own := sorted(self.request_fields.keys() & {"model", "messages", "tools", "stream"}):
            raise ValueError(f"request_fields cannot set {own[0]}, which probekit decides")
        return self
