"""A chat model behind an OpenAI-compatible endpoint."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from probekit.core.errors import InputError, ProbekitError, require
from probekit.core.files import parse_json
from probekit.core.records import Json, Message
from probekit.core.terminal import printable

KEY_VARIABLE = "OPENAI_API_KEY"
_NEWER_LIMIT = "max_completion_tokens"
TOP_TOKENS = 20  # the most that OpenAI's own endpoint returns
_LEAST_CONTEXT = 64  # A smaller count of tokens is a placeholder.
_MORE_WORDS = " and so on" * 8
_PIECE = re.compile(r"[\u3040-\u9fff]{1,4}|\d{1,3}|(?:[^\W\d_\u3040-\u9fff]|')+")
"""A word or a few digits: tokenizers give each at least one token."""


class RemoteChat:
    """Asks one model at one URL. There is no default host, and the key is never stored."""

    def __init__(self, url: str, model: str, *, timeout: float = 120, retries: int = 4) -> None:
        if not url:
            raise InputError("A remote model needs its endpoint's base URL.")
        self._openai = require("openai", "A remote model")
        self.url, self.model = url, model
        self._limit_name = "max_tokens"
        # Local servers want no key, but the client insists on having one.
        key = os.environ.get(KEY_VARIABLE) or "none"
        self._client = self._openai.OpenAI(
            base_url=url, api_key=key, timeout=timeout, max_retries=retries
        )

    def next_tokens(self, messages: Sequence[Message]) -> list[tuple[str, float]]:
        """The likeliest first tokens of the reply, each with its log-probability."""
        reply = self.post(
            "chat",
            messages=list(messages),
            max_tokens=1,
            # Some servers report log-probabilities after the temperature; 1 leaves them alone.
            temperature=1.0,
            top_p=1.0,
            logprobs=True,
            top_logprobs=TOP_TOKENS,
        )
        try:
            top = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
            tokens = [(str(entry["token"]), float(entry["logprob"])) for entry in top]
        except (LookupError, TypeError, ValueError):
            tokens = []
        if not tokens or any(math.isnan(value) or value > 1e-3 for _, value in tokens):
            raise InputError(
                f"{self} replied without usable log-probabilities. "
                "Use a model and a server that support logprobs and top_logprobs."
            )
        return tokens

    def post(self, kind: Literal["chat", "text"], **request: Any) -> Any:
        """The JSON with which the server answers a whole chat or text completion."""
        reply = self._post(kind, request)
        if (read := tokens_read(reply)) >= _LEAST_CONTEXT and self._is_cut(kind, request, read):
            raise InputError(
                f"{self} read only {read:,} tokens of a longer prompt, so its reply is not used. "
                "Give the server a longer context, such as with Ollama's OLLAMA_CONTEXT_LENGTH. "
                "If its template drops tool results, pass --tool-format fallback."
            )
        return reply

    def dropped(self, request: Json, read: int) -> str | None:
        """What the server's template leaves out of a chat, of which it counted ``read`` tokens.

        A part is left out if more words in it add nothing to the count.
        """

        def count(**changes: Any) -> int:
            try:
                return tokens_read(self._post("chat", request | changes))
            except ProbekitError:  # A failed check shows nothing.
                return 0

        messages, tools = request["messages"], request.get("tools")
        last = {message["role"]: at for at, message in enumerate(messages)}
        if "user" not in last or count(messages=_lengthened(messages, last["user"])) <= read:
            return None  # The count does not follow the prompt.
        if tools:
            function = tools[0]["function"]
            longer = function | {"description": (function.get("description") or "") + _MORE_WORDS}
            if count(tools=[tools[0] | {"function": longer}, *tools[1:]]) == read:
                return "tools"
        if "tool" in last and count(messages=_lengthened(messages, last["tool"])) == read:
            return "tool results"
        return None

    def close(self) -> None:
        self._client.close()

    def __str__(self) -> str:
        return printable(f"{self.model} at {self.url}")

    def _post(self, kind: str, request: Json) -> Any:
        with self._explained():
            if kind == "chat":
                reply = self._chat(self._client.chat.completions.with_raw_response, request)
            else:
                reply = self._client.completions.with_raw_response.create(
                    model=self.model, **request
                )
            return parse_json(reply.text)

    def _is_cut(self, kind: str, request: Json, read: int) -> bool:
        """Some servers silently drop what their context cannot hold, and only count the rest."""
        messages = request["messages"] if kind == "chat" else [{"content": request["prompt"]}]
        pieces = sum(len(_PIECE.findall(message["content"])) for message in messages)
        if read < 0.9 * pieces:
            return True
        if kind != "chat" or read < 500 or -read % 512 > 4:
            return False
        # The count is about a context's usual size. If that is chance, a longer prompt adds to it.
        longer = request | {"messages": _lengthened(messages, len(messages) - 1), "max_tokens": 16}
        return tokens_read(self._post(kind, longer)) <= read

    def _chat(self, api: Any, request: Json) -> Any:
        """Send the limit on tokens under the name that the server takes.

        OpenAI's reasoning models refuse ``max_tokens``. It still goes first, because some local
        servers silently ignore ``max_completion_tokens``, and would write without any limit.
        """
        request = request | {"model": self.model}
        limit, name = request.pop("max_tokens"), self._limit_name
        if _NEWER_LIMIT in (request.get("extra_body") or {}):
            return api.create(**request)  # the user's own request fields set it
        try:
            return api.create(**request, **{name: limit})
        except self._openai.BadRequestError as error:
            if name == _NEWER_LIMIT or name not in error.response.text:
                raise
        reply = api.create(**request, **{_NEWER_LIMIT: limit})
        self._limit_name = _NEWER_LIMIT
        return reply

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except self._openai.APIStatusError as error:
            raise self._refusal(error.status_code, error.response.text) from None
        except (self._openai.OpenAIError, ValueError) as error:
            raise ProbekitError(
                f"No usable reply from {self}: {_quote(str(error))} "
                "Check that the server is up, then run again."
            ) from None

    def _refusal(self, status: int, message: str) -> ProbekitError:
        refused = f"{self} refused the request (HTTP {status}): {_quote(message)}"
        if status in (401, 403):
            return InputError(f"{refused} Set {KEY_VARIABLE} to a key for this endpoint.")
        if status == 429 or status >= 500:
            return ProbekitError(f"{refused} Run again later.")
        if status == 400 and "temperature" in message:
            return InputError(f"{refused} Reasoning models may take only --temperature 1.")
        return InputError(f"{refused} Check the URL and the model's name.")


def _lengthened(messages: list[Json], at: int) -> list[Json]:
    longer = messages[at] | {"content": messages[at]["content"] + _MORE_WORDS}
    return [*messages[:at], longer, *messages[at + 1 :]]


def tokens_read(reply: Any) -> int:
    """0 if the server does not say."""
    try:
        return int(reply["usage"]["prompt_tokens"])
    except (LookupError, TypeError, ValueError, OverflowError):
        return 0


def _quote(message: str) -> str:
    """A server's words, made safe to print: some servers repeat the key that they were sent."""
    if key := os.environ.get(KEY_VARIABLE):
        message = message.replace(key, "[key]")
    return printable(message[:300]).rstrip(".") + "."
