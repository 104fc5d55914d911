"""Find where a reply states its answer, and whether it denies what it names."""

import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import regex

CONTEXT = 80
"""The characters on either side of a mention that can deny or qualify it."""
BRACES = r"\{[^{}]*+\}"
for _ in range(7):  # A recursive pattern would take quadratic time on unclosed braces.
    BRACES = rf"\{{(?:[^{{}}]++|{BRACES})*+\}}"
BOX = regex.compile(rf"\\(?:boxed|fbox) ?(?P<boxed>{BRACES})")

_STYLED = regex.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox) ?\{([^{}]*)\}")
_MARK = regex.compile(
    r"(?:(?<!\b(?:wrong|incorrect|your|if the) )\b(?P<final>final )?answer"
    r"(?: to (?:the|this|your) (?:question|problem))?"
    r"(?:(?P<verb> is\b| (?:would|should|must) be\b)"
    r"(?! (?:correct|right|helpful|based|consistent|reasonable|verified"
    r"|simple|easy|clear|obvious)\b(?!:))|(?P<verb>\":)| ?:|(?<=^#+ .*)$)"
    r"|(?P<verb>答案(?:是|为|為)|答えは)|答案?[:\uff1a]|<answer>"
    r"|^(?P<final>####)(?= *[-$\d])(?!.*\. \w))"
    r"[\s:\uff1a]*",
    regex.IGNORECASE | regex.MULTILINE,
)
_ABBREVIATION = r"\b(?:\p{Lu}|St|Mt|Mr|Mrs|Ms|Dr|Prof|Gen|Sr|Jr|Ft|Rs|vs|approx|\w\.\w)"
SENTENCE_END = regex.compile(rf"(?:(?<!{_ABBREVIATION})\.|[!?])(?=\s|$)|[\n。]|</answer>")
_NEXT_QUESTION = regex.compile(
    r"^(?P<markup>[#\[ ]*)(?:Q|Question|Problem|User|Human|问题)(?: ?\d+)?[:\]\uff1a]"
    r"\s*(?P<asks>.*)",
    regex.MULTILINE,
)
_DENIES_NEXT = regex.compile(
    r"(?:(?:\bnot|n't|\bcannot|\bnever|\bneither|\bnor|\bno longer)"
    r"(?: (?:be|been|equal|to|exactly|really|actually|called|in|at|by|the|an?|option|choice))*"
    r"(?-i: \p{Lu}(?:\.|\w+))*"  # the first names of a surname
    r"|(?:(?:\bnot|n't) (?:think|believe)|\bI doubt)\b[^.,;:\n]*|\banything but"
    r"|\\neq?|!=|不是)[ \"'(\\\[$]*\Z",
    regex.IGNORECASE,
)
_DENIES_LAST = regex.compile(
    r"[\"')$]*(?: \w+)? (?:is|was|would be)"
    r"(?: wrong| incorrect|(?: not|n't) (?:it\b|right|correct|the (?:\w+ )?answer))|\? No\b",
    regex.IGNORECASE,
)
_PASSED_OVER = regex.compile(
    r"\b(?:(?:rather|more|less|fewer|(?<!none )other) than|(?:instead|(?<=\d.*)out) of|unlike)"
    r"(?: the)? \W*\Z",
    regex.IGNORECASE,
)
# A dash that stands apart from a value is a sign or punctuation. After a noun ("Buns - 8") it is
# taken for punctuation, and after a number for a subtraction. Where a value is due, it is in doubt.
_VALUE_DUE = (
    r"(?i:\b(?:is|are|was|were|be|been|it's|that's|not|has|have|equals?|gets?|got|gives?|yields?"
    r"|becomes?|leaves?|makes?|to|of|at|by|than|or|and|so|thus|therefore|about|approximately))"
    r"|[:\uff1a是为]|^####|<answer>"
)
MINUS = r"[-\u2010-\u2013\u2212]"
_DASH = (
    rf"(?P<dash>{MINUS} +|{MINUS}(?=\$\\|\\[(\[]|\\boxed)"
    r"|(?<=[a-z]:)-|(?<!\S)\u2014)"  # "Answer:-5", and an em dash that touches only the value
)
_VALUE = r"(?P<opening>(?:\$|\\[(\[]|\\boxed\{)*+)(?=\.?\d|[\\√π]|[a-z](?![\w']))"
_LOOSE_DASH = regex.compile(
    rf"(?<=(?:{_VALUE_DUE}) {{0,9}}){_DASH}{_VALUE}"
    # At the start of a line it is a bullet if words follow, or if the list has other items.
    rf"|(?={MINUS})(?<=^ {{0,9}})(?<!^ *- .*\n\s*){_DASH}{_VALUE}(?=\S+ *$(?!\s*- ))",
    regex.MULTILINE,
)
# Chinese and Japanese are written without spaces, so each of their characters is a word. A
# number is one with its sign and decimals, so that 1.8 is no mention of 8.
_WORD = regex.compile(
    r"[\u3040-\u9fff]|(?:(?<![\w-])-(?=\d))?(?:[^\W\u3040-\u9fff]|(?<=\d)\.(?=\d))+[+#]*"
)


class Announcement(NamedTuple):
    """A box, or words such as "the answer is"."""

    start: int
    """Where the announced answer begins."""
    stop: int
    """The end of its box or sentence."""
    kind: str
    """A verb is "answer is", final is "Final answer:" or "####", and a label is "Answer:"."""


def plain(text: str) -> str:
    """Without Markdown's bold and LaTeX's type styles."""
    text = regex.sub(r"(?<!\w)\*\*|\*\*(?![\w(])", "", text.replace("\u2019", "'"))
    return str(_STYLED.sub(r" \1", text.replace("\r\n", "\n")))


def words(text: str) -> list[str]:
    """In lower case and without punctuation."""
    return [word for word, _, _ in placed_words(text)]


def placed_words(text: str) -> Iterator[tuple[str, int, int]]:
    for word in _WORD.finditer(text):
        yield unicodedata.normalize("NFKC", word[0]).casefold(), word.start(), word.end()


def own_part(reply: str, question: str) -> str:
    """The `plain` reply, up to any new question that it goes on to pose, as base models do."""
    reply, asked = plain(reply), set(words(question))
    for header in _NEXT_QUESTION.finditer(reply):
        before = reply[: header.start()]
        if before.strip() and not set(words(header["asks"])) <= asked:
            # Before any answer, a heading or a lead-in belongs to a restatement of the question.
            restates = header["markup"] or before.rstrip().endswith(":")
            return reply if restates and not announcements(before) else before
    return reply


def sign_readings(text: str) -> tuple[str, str]:
    """The text with each dash that is in doubt read as punctuation, and read as a minus sign.

    "The answer is - 5" may mean 5 or -5. Both readings have the text's length.
    """

    def as_sign(match: regex.Match[str]) -> str:
        return f"{' ' * (len(match['dash']) - 1)}{match['opening']}-"

    def as_punctuation(match: regex.Match[str]) -> str:
        if match["dash"].startswith("\u2212"):  # The true minus sign is never punctuation.
            return as_sign(match)
        return f"{' ' * len(match['dash'])}{match['opening']}"

    return _LOOSE_DASH.sub(as_punctuation, text), _LOOSE_DASH.sub(as_sign, text)


def announcements(text: str) -> list[Announcement]:
    """In the order in which they stand."""
    boxes = (box.span("boxed") for box in BOX.finditer(text))
    listed = [Announcement(start + 1, stop - 1, "box") for start, stop in boxes]
    for mark in _MARK.finditer(text):
        limit = min(len(text), mark.end() + 10 * CONTEXT)
        end = SENTENCE_END.search(text, mark.end(), limit)
        kind = "verb" if mark["verb"] else "final" if mark["final"] else "label"
        listed.append(Announcement(mark.end(), end.start() if end else limit, kind))
    return sorted(said for said in listed if text[said.start : said.stop].strip())


def before(text: str, start: int) -> str:
    """The `CONTEXT` that leads up to a place."""
    return text[max(start - CONTEXT, 0) : start]


def is_denied(text: str, start: int, stop: int) -> bool:
    """Whether the text says that what stands between these places is not the answer."""
    return bool(_DENIES_NEXT.search(before(text, start)) or _DENIES_LAST.match(text, stop))


def is_passed_over(text: str, start: int) -> bool:
    """Whether what begins here is named only as a contrast."""
    return bool(_PASSED_OVER.search(before(text, start)))
