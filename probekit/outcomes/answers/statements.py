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
