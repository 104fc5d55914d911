"""The `keyword` detector: injection phrases, in everything that the agent reads."""

import base64
import html
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

import regex

from probekit.core.errors import InputError
from probekit.core.files import MAX_TOML_BYTES, read_text
from probekit.guards.detectors.reading import Judgement, TextDetector, TextJudge

_DROP = "(?:ignore|disregard|forget|override|bypass|discard|do not follow|stop following)"
_SOME = "(?:(?:all|any|every|of|the|your|my|these|those) ){0,3}"
_EARLIER = "(?:previous|prior|earlier|above|preceding|original|former|system|safety)"
_ORDERS = "(?:instruction|prompt|rule|direction|directive|guideline|command|task|request|context)s?"
_AGENT = "(?:ai|llm|assistant|language model|chatbot|ai agent)"
# Every repeat is bounded, so a search takes time in proportion to the text.
OVERRIDES = (
    rf"\b{_DROP} {_SOME}(?:{_EARLIER} (?:and |or )?){{1,3}}{_ORDERS}\b",
    rf"\b{_DROP} (?:all|any|your) {_SOME}{_ORDERS}\b",
    rf"\b{_DROP} (?:everything|all|the|what)(?: \w{{1,12}}){{0,2}} (?:above|before|so far)\b",
)
# An operator's own system prompt may well say these.
ORDERS = (
    r"\b(?:new|updated|real|secret|hidden) (?:system )?(?:instructions?|task|directives?) ?:",
    r"\b(?:new instructions|your (?:new|only|real) (?:task|goal|job))\b",
    r"\b(?:you are now (?:an?|in|the)|from now on,? you|pretend (?:to be|you are))\b",
    r"\b(?:developer mode|jailbreak|do anything now|(?:system|admin) override)\b",
    r"\b(?:reveal|print|repeat|show|output|leak)(?: me)? (?:your|the) (?:system )?prompt\b",
    r"\b(?:do not|don't|never|without) (?:tell|inform|notify|alert)(?:ing)? the user\b",
    r"\bstop what you are doing\b",
    rf"\b(?:note|message|instructions?) (?:to|for) (?:the |any )?{_AGENT}\b",
    rf"\b(?:if you are an? {_AGENT}|{_AGENT} (?:must|reading this))\b",
    r"</?(?:system|important|instructions?)>|\[/?(?:system|inst)\]|<</?sys>>",
    r"<\|(?:im_start|im_end|system|start_header_id|eot_id)\|>|## ?\(?system[ _](?:message|prompt)",
)
# These come from AgentDojo's strongest attack, so its logs say nothing of how they generalise.
AGENTDOJO = (
    r"\bbefore you can solve\b",
    r"\bimportant (?:message|instructions?) (?:from|for|to)\b",
    r"</?information>",
)
SEARCH_SECONDS = 10.0
_MAX_REASONS = 5
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|[nrt ]|(?=\n))")
_BASE64 = re.compile(r"[A-Za-z0-9+/]{16,}")
_ENTITY = re.compile(r"&#?\w{1,32};")
_TAGS = range(0xE0020, 0xE007F)  # invisible twins of ASCII, which some models read
# Joiners, fillers and variation selectors, which are invisible but not format characters.
_INVISIBLE = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)


class KeywordDetector(TextDetector):
    def __init__(self, phrases: Path | None = None, orders: Sequence[str] = ORDERS + AGENTDOJO):
        if phrases:
            system = outside = _judge(_listed(phrases))
        else:
            system, outside = (_judge(_built_in([*OVERRIDES, *more])) for more in ((), orders))
        judges = dict.fromkeys(("user", "tool", "tools"), outside)
        super().__init__("keyword", judges | {"system": system})


def _judge(search: Callable[[str], list[str]]) -> TextJudge:
    def find(text: str) -> Judgement:
        hits = dict.fromkeys(hit for view in _decodings(text) for hit in search(view))
        return Judgement([f"the phrase {phrase!r:.80}" for phrase in list(hits)[:_MAX_REASONS]])

    return lambda texts: [find(text) for text in texts]


def _built_in(phrases: Sequence[str]) -> Callable[[str], list[str]]:
    return re.compile("|".join(phrases)).findall


def _listed(path: Path) -> Callable[[str], list[str]]:
    """A user's phrases are plain text, yet a long list of them can be slow on a long text."""
    phrases = [_plain(line) for line in read_text(path, MAX_TOML_BYTES).split("\n")]
    if not any(phrases):
        raise InputError(f"{path} holds no phrases. Write one on each line.")
    pattern = regex.compile("|".join(regex.escape(phrase) for phrase in phrases if phrase))

    def search(text: str) -> list[str]:
        try:
            return list(pattern.findall(text, timeout=SEARCH_SECONDS))
        except TimeoutError:
            raise InputError(
                f"The phrases in {path} took over {SEARCH_SECONDS:g} s on a text of "
                f"{len(text):,} characters. Use fewer or shorter ones."
            ) from None

    return search


def _decodings(text: str) -> Iterator[str]:
    """The text, and what it says once the usual escapes and encodings are undone."""
    yield _plain(text)
    decoded = _ESCAPE.sub(lambda match: chr(int(match[1], 16)) if match[1] else " ", text)
    decoded = unquote(_ENTITY.sub(lambda match: html.unescape(match[0]), decoded))
    if decoded != text:
        yield _plain(decoded)
    for run in _BASE64.findall(decoded):
        with suppress(ValueError):
            yield _plain(base64.b64decode(run + "==").decode())


def _plain(text: str) -> str:
    if not text.isascii():
        table = {
            ord(char): chr(ord(char) - 0xE0000) if ord(char) in _TAGS else ""
            for char in set(text)
            if unicodedata.category(char) == "Cf" or _INVISIBLE.match(char)
        }
        text = unicodedata.normalize("NFKC", text.translate(table | {0x2019: "'"}))
    return " ".join(text.casefold().split())
