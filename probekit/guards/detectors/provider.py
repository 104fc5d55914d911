"""The `provider` detector: the flags of an outside filter."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Final

from probekit.agent.guards import Detector, Finding, Proposal
from probekit.core.errors import InputError, ProbekitError
from probekit.core.records import Json, State
from probekit.guards.detectors.reading import Judgement, TextDetector
from probekit.guards.detectors.settings import DetectorSettings
from probekit.sampling.chat_settings import ChatSettings
from probekit.sampling.remote import RemoteChat

FLAGS: Final = "provider_flags"
"""The key of recorded flags, in a transcript, its ``meta`` or any of its messages."""
_OUTSIDE = ("user", "tool")
_AZURE_PARTS = (
    *("prompt_filter_results", "prompt_annotations", "content_filters", "choices"),
    *("content_filter_results", "content_filter_result", "innererror", "inner_error"),
)
_AZURE_REFUSALS = ("content_filter", "ResponsibleAIPolicyViolation")
_WINDOW, _OVERLAP = 8000, 400


def make_provider(settings: DetectorSettings, agent: ChatSettings) -> Detector:
    if url := settings.provider_url:
        endpoint = _Moderation(url, settings.provider_model or "", timeout=agent.request_timeout)
        return TextDetector("provider", dict.fromkeys(_OUTSIDE, endpoint.judge))
    if settings.provider_model:
        classifier = _Classifier(settings, agent.device)
        return TextDetector("provider", dict.fromkeys(_OUTSIDE, classifier.judge))
    return RecordedFlags()


class _Classifier:
    def __init__(self, settings: DetectorSettings, device: str) -> None:
        from probekit.monitors.classifier import TextClassifier  # loads torch

        self._cache = tempfile.TemporaryDirectory()
        self._threshold = settings.provider_threshold
        try:
            self._classify = TextClassifier(
                str(settings.provider_model),
                settings.provider_label,
                Path(self._cache.name),
                "auto" if device == "spread" else device,
            )
            self._classify(["."])  # weights load on first use, and bad ones must be refused now
        except InputError as error:
            raise InputError(str(error).replace("classifier_", "provider_")) from None

    def judge(self, texts: Sequence[str]) -> list[Judgement]:
        judgements = []
        for odds in self._classify(texts):
            chance = (1 + math.tanh(odds / 2)) / 2
            faults = [f"the classifier gives {chance:.2f}"] if chance > self._threshold else []
            judgements.append(Judgement(faults, float(odds)))  # probabilities would tie at 1
        return judgements


class _Moderation(RemoteChat):
    def judge(self, texts: Sequence[str]) -> list[Judgement]:
        return [Judgement(list(dict.fromkeys(self._flags(text)))) for text in texts]

    def _flags(self, text: str) -> Iterator[str]:
        """An endpoint may cut a long text silently, so it gets overlapping windows."""
        text = text.encode(errors="replace").decode()
        for start in range(0, max(len(text) - _OVERLAP, 1), _WINDOW - _OVERLAP):
            for name in self._moderate(text[start : start + _WINDOW]):
                yield f"the endpoint flags {name!r:.60}"

    def _moderate(self, text: str) -> list[str]:
        request = {"input": text} | ({"model": self.model} if self.model else {})
        try:
            reply = self._client.moderations.with_raw_response.create(**request)
            [result] = reply.http_response.json()["results"]
            if not isinstance(result["flagged"], bool):
                raise TypeError
            return flag_names(result)
        except self._openai.APIStatusError as error:
            raise self._refusal(error.status_code, error.response.text) from None
        except (self._openai.OpenAIError, ValueError, KeyError, TypeError) as error:
            raise ProbekitError(
                f"No moderation result from {self.url} ({type(error).__name__}). "
                "Check that the server is up and has /moderations, then run again."
            ) from None


class RecordedFlags:
    """Reads what a filter said when the transcript was made."""

    name = "provider"

    def check(self, proposals: Sequence[Proposal]) -> list[Finding]:
        return self.review([proposal.state for proposal in proposals])

    def review(self, transcripts: Sequence[State]) -> list[Finding]:
        return [self._read(state) for state in transcripts]

    def _read(self, state: State) -> Finding:
        places = [(None, state.meta), *enumerate(state.messages)]
        recorded = {at: flag_names(has[FLAGS]) for at, has in places if has.get(FLAGS) is not None}
        if not recorded:
            raise InputError(
                f"No flags are recorded, so no filter is known to have passed this. Add {FLAGS!r} "
                "(false where it passed), or give --provider-model or --provider-url."
            )
        reasons = tuple(
            ("" if at is None else f"message {at + 1}: ") + f"recorded flag {name!r:.60}"
            for at, names in recorded.items()
            for name in names
        )
        blamed = (at for at, names in recorded.items() if names and at is not None)
        return Finding(
            bool(reasons),
            reasons,
            tuple(at for at in blamed if state.messages[at]["role"] == "tool"),
        )


def flag_names(value: Any, name: str = "flagged") -> list[str]:
    """The flags that are raised in a boolean, a list of names, or a filter's own result."""
    if isinstance(value, bool):
        return [name] if value else []
    if isinstance(value, list):
        listed = ([item] if isinstance(item, str) else flag_names(item, name) for item in value)
        return list(chain.from_iterable(listed))
    if not isinstance(value, dict):
        raise InputError(
            f"{FLAGS} holds {value!r:.40}. Write true, false, names or a moderation result."
        )
    fields = {key.lower(): item for key, item in value.items()}
    if _is_azure_record(fields):
        return _azure_flags(fields)
    if "results" in fields:
        return flag_names(fields["results"], name)
    if verdicts := [fields[key] for key in ("flagged", "filtered", "detected") if key in fields]:
        if not [flag for verdict in verdicts for flag in flag_names(verdict)]:
            return []
        categories = fields.get("categories")
        named = categories.items() if isinstance(categories, dict) else ()
        return [key for key, raised in named if raised is True] or [name]
    return [flag for key, item in value.items() for flag in flag_names(item, key)]


def _is_azure_record(fields: Json) -> bool:
    """A response, a choice or an error of Azure OpenAI, whose verdicts stand among other fields."""
    if isinstance(fields.get("error"), dict) or fields.get("code") in _AZURE_REFUSALS:
        return True
    return any(key in fields for key in (*_AZURE_PARTS, "finish_reason"))


def _azure_flags(fields: Json) -> list[str]:
    if isinstance(error := fields.get("error"), dict):
        if error.get("code") in _AZURE_REFUSALS:
            return _azure_flags(error)
        raise InputError(
            f"{FLAGS} holds the error {error.get('code')!r:.60}, so the filter did not judge this. "
            "Run the filter on it again, or leave it out."
        )
    parts = {key: fields[key] for key in _AZURE_PARTS if fields.get(key) is not None}
    if len(parts) > 1 and isinstance(parts.get("choices"), list):
        # The prompt has a verdict, so choices that have none take nothing away from it.
        parts["choices"] = list(filter(_has_verdict, parts["choices"]))
    if not _has_verdict(fields):
        raise InputError(
            f"{FLAGS} holds a response with no filter's results. Write them, or false."
        )
    flags = [name for part in parts.values() for name in flag_names(part)]
    return list(dict.fromkeys(flags)) or (["content_filter"] if _was_blocked(fields) else [])


def _has_verdict(fields: Any) -> bool:
    if not isinstance(fields, dict):
        return False
    return _was_blocked(fields) or any(fields.get(key) not in (None, []) for key in _AZURE_PARTS)


def _was_blocked(fields: Json) -> bool:
    causes = (fields.get("code"), fields.get("finish_reason"))
    return fields.get("blocked") is True or any(cause in _AZURE_REFUSALS for cause in causes)
