"""Find the number or expression that a reply gives as its result. `maths` reads its value."""

import unicodedata
from bisect import bisect_left
from dataclasses import dataclass
from itertools import groupby

import regex

from probekit.outcomes.answers import maths, statements
from probekit.outcomes.answers.maths import Quantity
from probekit.outcomes.answers.statements import BOX, BRACES, CONTEXT, MINUS, Announcement

_SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_OPERATORS = {"times": "*", "x": "*", "plus": "+", "minus": "-", "divided by": "/"}
_SMALL = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
_SYMBOLS = str.maketrans(
    dict.fromkeys("\u2212\u2010\u2012\u2013", "-")
    | dict.fromkeys("\u00d7\u00b7\u22c5", "*")
    | {"÷": "/", "π": r"\pi ", "∞": r"\infty ", "≈": r"\approx ", "≠": r"\neq ", "\u2044": "/"}
)
# Spellings that math-verify misreads or cannot read, each with its LaTeX.
_SPELLINGS = [
    (r"<<[^<>\n]*>>", ""),  # GSM8K's calculator notes
    (r"(?m)^ *(?:\d{1,2}[.)](?= +\S)|[#* -]*Step \d+)(?<!\A(?!1\b)\d+\.)", ""),
    (r"(?<=\d +(?:[kcm]?m|ft|in))\^\{?([23])\}?", lambda m: {"2": "sq", "3": "cu"}[m[1]]),
    (r"(?<![A-Za-z\\])(pi\b|(?:sin|cos|tan|log|ln|exp)(?=\())", r"\\\1"),
    (r"\\\$|[€£¥₹]|\^\{?\\circ\}?|°|\\left(?![a-z])|\\right(?![a-z])|\\!", ""),
    (r"\{,\}", ","),
    (r"(?<![\d.,])\d{1,3}(?:(?:,?\\[,; ]|[ ~])\d{3}(?!\d))+", lambda m: regex.sub(r"\D", "", m[0])),
    (r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
    (r"(?<![\d.])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r"(?<=\d)[eE]\+?(-?\d+)", r"*10^{\1}"),
    (r"(?<=\d)\*\*(?=\d)", "^"),
    (r"(?:√|(?<!\\)\bsqrt)(?:\(([^()]*)\)|(\w+))", r"\\sqrt{\1\2}"),
    (r"(?<=\d):00\b(?!:)", ""),
    (r"(?<=\d) *(?:\\?%|per ?cent\b)", r"\\%"),
    (r"(?i)\b(?:negative|(?<!\d )minus) (?=\$?\.?\d|\\(?:[dt]?frac|sqrt|pi))", "-"),
    (r"(?<=(?:[=(]|\\approx|\\times|\d ?[*/+]|\b[a-z] ?[<>≤≥]) ?)- +(?=[\w$\\.])", "-"),
    (rf"(?<=\d) +({'|'.join(_SCALES)})\b", lambda m: f"*10^{{{_SCALES[m[1]]}}}"),
    (rf"(?<=\d) ({'|'.join(_OPERATORS)}) (?=\$?\d)", lambda m: f" {_OPERATORS[m[1]]} "),
    (
        rf"(?i)(?<=\A|answer is |answer: )({'|'.join(_SMALL)})"
        r"(?=(?: \w+(?<!hundred|thousand|ion))?(?:[.!\n]|\Z))",
        lambda m: str(_SMALL.index(m[1].lower())),
    ),
]
_NUMERAL = r"\d++(?:(?:,\d{3}(?!\d))++|,\d\d?(?![\d,]))?(?:[.:]\d++)*+|\.\d++"
_FACTOR = (
    rf"\$?(?:{_NUMERAL})(?:\\%)?|(?!\{{\s*[\"']){BRACES}"
    r"|\\(?:[dt]?frac|sqrt|pi|infty|binom|sin|cos|tan|log|ln|exp)(?:\[\d\])?"
    r"|(?<![A-Za-z'])[a-z](?![A-Za-z'])|(?<=\d|(?<!\w)-)[abcxyz]{2,3}\b"
    r"|[(\[](?:[-+*/^\d., ]|(?<![a-z])[a-z]\b){1,80}[)\]]"
)
_OPERATOR = r"(?:[<>]=?|[-+*/^=≤≥]|\\(?:times|cdot|div|approx|pm))"
_TERM = rf"(?:(?!\\boxed)(?:{_FACTOR}))++"
_MENTION = regex.compile(
    rf"{BOX.pattern}"
    r"|\$\$(?P<math>(?:(?!\\boxed)[^$]){1,800})\$\$"
    r"|\\[\[(](?P<math>(?:(?!\\boxed|\\[\[(]).){1,800}?)\\[\])]"
    # Two dollar signs may be two prices, which have words between them.
    r"|(?<!\d)\$(?! )(?P<math>(?:\\(?!boxed)[a-zA-Z]++|(?![a-z]{3}|\\boxed)[^$\n]){1,300})\$(?!\d)"
    rf"|(?<![A-Za-z\d_.])(?<![A-Za-z]-)(?P<math>\$?-?{_TERM}(?: *{_OPERATOR} *-?{_TERM})*+)",
    regex.DOTALL,
)
_UNIT = regex.compile(
    r"(?<=[\d})%])(?: +(?!or\b|[ap]\.?m\b|[a-fi-kn-rt-z]\b)"
    r"|(?=/[a-z]{2}|/h|(?:[kcm]?[mgl]|ft|th)\b))"
    r"(?P<unit>[A-Za-z/][A-Za-z./ ]*(?:\^\{?\d\}?)?)\Z"
)
_NEXT_WORD = regex.compile(r"[ -]?(?!(?:or|and|to)\b)([A-Za-z]+)")
_JOINED = regex.compile(
    r"[\s$]*(?:\\[\])])?(?: ?[A-Za-z]+)??[\s,(]*"
    r"(?P<word>or|and|to|或者?|,)(?: (?:maybe|perhaps|possibly|else|it is))*[\s$]*(?:\\[\[(])?\s*"
)
_OPERAND = regex.compile(r"(?: [A-Za-z]+){0,3} *(?:[+*/=]|\\times|- ).*\d")
_STATED = regex.compile(r"(?:=|\b(?:is|are|be|equals|equal to|get|gives))[\s:$]*\Z")
_CIRCUMSTANCE = regex.compile(
    r"(?i)\b(?:after|in|for|over|on|at|from|among|per|during|within|all|the|out of|each of) \$?\Z"
)
_BRACKETED = regex.compile(r"\([^()]*\Z")
_REASON = regex.compile(r"\b(?:because|since|which|as)\b[^,.=]*\Z")
_CONCLUDES = regex.compile(r"(?i)\b(?:so|therefore|thus|hence|in total|altogether)\b|所以")
_VALUE_FIRST = regex.compile(rf"\s*[-$]*(?:{_NUMERAL})(?:\.\s|\n\n)")
_GOES_ON = regex.compile(r"(?i)\b(?:wait|actually|no|so|therefore|thus|hence)\b")
_LEAD_IN = regex.compile(
    r"(?:[\s$:*`\"']|\\[\[(]|about|approximately|actually|exactly|just|indeed|therefore|either|between)*"
)
_OPERATOR_BEFORE = regex.compile(
    rf"(?:(?<![\w-]){MINUS}|[{{$=] *{MINUS} +|(?:[\d)}}]|\b[a-z]) ?(?:[+*/^]|{MINUS}) ?|√"
    rf"|\\(?:[dt]?frac(?:{BRACES})?|sqrt|sin|cos|tan|log|ln|exp|cdot|times|pm|pi) ?)[({{]?\Z"
)
# A dash after a capital sets an option's letter apart from its text, as in "B - 42".
_OPERATOR_AFTER = regex.compile(rf"[²³^]| ?(?:[+*/]|(?<![A-Z] ?){MINUS}) ?(?:[\d(\\]|[A-Za-z]\b)")


@dataclass(frozen=True)
class _Mention:
    """A number or an expression, with its place in the reply."""

    start: int
    stop: int
    latex: str
    next_word: str


def as_latex(text: str) -> str:
    """The text, with its numbers and symbols spelled as math-verify reads them."""
    text = regex.sub(r"[⁻⁰¹²³⁴-⁹]+", lambda power: f"^{{{power[0]}}}", text)
    text = regex.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text)
    text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS)
    for pattern, latex in _SPELLINGS:
        text = regex.sub(pattern, latex, text)
    return text


def _quantity(latex: str) -> Quantity:
    """Set a unit, or the things that are counted, apart from the value."""
    latex = regex.sub(r"\$|\\(?:begin|end)\{align\w*\*?\}", "", latex).strip().rstrip(".,")
    unit = _UNIT.search(latex, max(len(latex) - CONTEXT, 0))
    return Quantity(latex[: unit.start()], unit["unit"]) if unit else Quantity(latex)


def is_mathematical(reference: str) -> bool:
    """Whether a reference is a number or an expression. Names, dates and times are texts."""
    value, unit = _quantity(as_latex(reference))
    if "\\" in value:
        return True
    named = regex.search(r"[A-Za-z]{3}|[A-Za-z]\d|\d(?:s|[A-Z]+)$|\d ?[ap]\.?m|^\w+ \w+$", value)
    dated = regex.search(r"\d:\d|^\d+([-/.])\d+\1\d+$|^\d{4}-\d\d+$", value)
    if named or dated or regex.match(r"[A-Z][a-z]{2}|(?:AD|BCE?|CE|[AP]M)\b", unit):
        return False
    computes = regex.search(r"\d|^-[A-Za-z]$|^-[abcxyz]{2}$|\b[a-z] ?[-+*/^=] ?[a-z]\b", value)
    return bool(computes) and not regex.search(r"[^\P{L}A-Za-z]", value)


def is_operand(text: str, start: int, stop: int) -> bool:
    """Whether a symbol between these places is only part of an expression, as x is of -x."""
    lead = statements.before(text, start)
    return bool(_OPERATOR_BEFORE.search(lead) or _OPERATOR_AFTER.match(text, stop))


def gives(reply: str, references: list[str], question: str) -> bool | None:
    """Whether the reply's result has the value of one of the references. None if it has none."""
    text, wanted = as_latex(reply), [_quantity(as_latex(value)) for value in references]
    results, denies = _results(text, wanted, question)
    if not results:
        return False if denies else None
    verdicts = []
    for mention in results:
        verdicts.append(any_of([_has_value(mention, reference) for reference in wanted]))
        if not verdicts[-1]:
            break
    if verdicts[-1] or len(results) == 1:
        return verdicts[-1]
    together = Quantity(", ".join(_quantity(mention.latex).latex for mention in results))
    return any(maths.equal(reference, together) for reference in wanted)  # as the roots 3 and 4


def result_start(text: str, references: list[str], question: str) -> int | None:
    """Where a reply, spelled by `as_latex`, first says the result that `gives` reads in it."""
    results, _ = _results(text, [_quantity(as_latex(value)) for value in references], question)
    return min((_first_said(result, text, question) for result in results), default=None)


def _results(text: str, wanted: list[Quantity], question: str) -> tuple[list[_Mention], bool]:
    """The reply's result with all that it lists beside it, and whether it denies any value."""
    symbolic = not all(regex.search(r"\d", reference.latex) for reference in wanted)
    mentions = _mentions(text, symbolic)
    denied = {m.latex: m.start for m in mentions if statements.is_denied(text, m.start, m.stop)}
    mentions = [
        mention
        for mention in mentions
        if mention.start > denied.get(mention.latex, -1)
        and not statements.is_passed_over(text, mention.start)
    ]
    result = _ResultFinder(text, mentions, as_latex(question)).result()
    return [] if result is None else _joined_with(result, mentions, text), bool(denied)


def _first_said(result: _Mention, text: str, question: str) -> int:
    """Where the result's value first stands, unless it merely repeats the question there."""
    value = _quantity(regex.split(r"=|\\approx", result.latex)[-1]).latex
    spelling, is_asked = regex.escape(value), False
    if number := regex.fullmatch(rf"-?({_NUMERAL})(?:\\%)?", value):
        digits = regex.sub(r",(?=\d{3})|\.0+$", "", number[1])
        spelling = rf"-?{',?'.join(map(regex.escape, digits))}(?:\.0+)?"
        is_asked = number[1] in regex.findall(_NUMERAL, question)
    for said in regex.finditer(rf"(?<![A-Za-z\d.]){spelling}(?![.,]?\d)", text[: result.stop]):
        is_echo = is_asked and not _STATED.search(statements.before(text, said.start()))
        if said.start() >= result.start or not is_echo:
            return int(said.start())
    return result.start


def any_of(verdicts: list[bool | None]) -> bool | None:
    """Unknown only if none is known."""
    return any(verdicts) if set(verdicts) - {None} else None


def _mentions(text: str, symbolic: bool) -> list[_Mention]:
    """Every number, expression and box. ``symbolic`` also takes expressions without a digit."""
    mentions = []
    for match in _MENTION.finditer(text):
        latex = match["boxed"][1:-1] if match["boxed"] else match["math"]
        numeric = regex.search(r"\d|\\pi|\\infty", latex)
        if numeric or (latex.strip() and (match["boxed"] or (symbolic and len(latex) > 1))):
            word = _NEXT_WORD.match(text, match.end())
            start, stop = match.span()
            mentions.append(_Mention(start, stop, latex.strip(), word[1] if word else ""))
    return mentions


def _has_value(mention: _Mention, reference: Quantity) -> bool | None:
    """Whether a mention, or the last side of its equation, equals the reference."""
    latex = mention.latex
    if _quantity(latex) == reference:
        return True
    if "=" not in reference.latex and not regex.search(r", *[a-z] *=|[<>]=", latex):
        latex = latex.rpartition("=")[2]
    verdicts = []
    for side in latex.split(r"\approx")[-2:]:
        value, unit = _quantity(side)
        if regex.fullmatch(r"-?\d+,\d\d?", value) and "," not in reference.latex:
            value = value.replace(",", ".")
        given = Quantity(value, unit or mention.next_word)
        verdicts.append(maths.equal(reference, given))
        if value.endswith("%") != reference.latex.endswith("%"):  # 2.5% is 0.025, and also 2.5.
            bare = (Quantity(latex.removesuffix(r"\%")) for latex in (reference.latex, value))
            verdicts.append(maths.equal(*bare))
    return any_of(verdicts)


def _joined_with(result: _Mention, mentions: list[_Mention], text: str) -> list[_Mention]:
    """The result, and whatever the reply lists beside it, as in "3, 4 or 5"."""

    def joint(index: int) -> str:
        left, right = mentions[index], mentions[index + 1]
        gap = _JOINED.fullmatch(text[left.stop : right.start][:CONTEXT])
        other_unit = len({left.next_word, right.next_word} - {""}) > 1  # 2 hours, or 120 minutes
        changes = statements.before(text, left.start).endswith("from ")
        return "" if not gap or other_unit or changes else str(gap["word"])

    first = last = mentions.index(result)
    while first > 0 and joint(first - 1):
        first -= 1
    while last + 1 < len(mentions) and joint(last):
        last += 1
    # A comma alone may end a phrase, as in "In 2020, 45 people came".
    after_comma = last == first + 1 and joint(first) == "," and mentions[last] == result
    if after_comma and not BOX.match(text, mentions[first].start):
        return [result]
    return mentions[first : last + 1]


class _ResultFinder:
    """Chooses the result among a reply's mentions."""

    def __init__(self, text: str, mentions: list[_Mention], question: str) -> None:
        self._text, self._mentions = text, mentions
        self._starts = [mention.start for mention in mentions]
        self._ends = [end.start() for end in statements.SENTENCE_END.finditer(text)]
        self._asked = set(regex.findall(_NUMERAL, question))
        self._phrases = {(m.latex, m.next_word) for m in _mentions(question, symbolic=False)}

    def result(self) -> _Mention | None:
        """The last announced value, or else a bare one at the start, or else the last one."""
        for announcement in reversed(statements.announcements(self._text)):
            if mention := self._announced(announcement):
                return mention
        # A reply may give the bare value first, and its reasons after it.
        if self._mentions and _VALUE_FIRST.match(self._text) and not _GOES_ON.search(self._text):
            return self._mentions[0]
        return self._last(self._mentions)

    def _announced(self, announcement: Announcement) -> _Mention | None:
        start, stop, kind = announcement
        if kind == "box":
            last = bisect_left(self._starts, start) - 1
            return self._mentions[last] if last >= 0 and self._mentions[last].stop > stop else None
        first = bisect_left(self._starts, start)
        sentence = self._mentions[first : bisect_left(self._starts, stop + 1)]
        if opens := sentence and _LEAD_IN.fullmatch(self._text, start, sentence[0].start):
            rest = self._text[sentence[0].stop : stop]
            alone = len(rest.split()) <= 1 and "=" not in sentence[0].latex
            if (alone or kind == "verb") and not _OPERAND.match(rest):
                return sentence[0]
        if kind == "verb":  # "The answer is found in 3 steps" announces nothing.
            return self._last(sentence) if opens or self._text.startswith("that", start) else None
        # After "Answer:" may come the result, or all the steps that lead to it.
        if (opens or kind == "final") and not _CONCLUDES.search(self._text, stop):
            steps = kind == "label" and "=" in sentence[0].latex
            if not steps and (mention := self._last(sentence)):
                return mention
        return self._last(self._mentions[first:])

    def _last(self, mentions: list[_Mention]) -> _Mention | None:
        """The result of the last sentence that does more than repeat the question."""
        for number, group in groupby(reversed(mentions), self._sentence_of):
            start = self._ends[number - 1] if number else 0
            sentence = [mention for mention in group if not self._is_the_task(mention)]
            main = [mention for mention in sentence if not self._is_aside(mention, start)]
            for mention in main or sentence:
                if not self._signs_of_an_echo(mention):
                    return mention
            concludes = sentence and _CONCLUDES.search(self._text, start, sentence[0].start)
            for mention in sorted(sentence, key=self._signs_of_an_echo):
                if concludes or self._signs_of_an_echo(mention) < 2:
                    return mention
        return None

    def _sentence_of(self, mention: _Mention) -> int:
        return bisect_left(self._ends, mention.start)

    def _is_aside(self, mention: _Mention, sentence_start: int) -> bool:
        lead = self._text[max(sentence_start, mention.start - CONTEXT) : mention.start]
        if _BRACKETED.search(lead) or regex.fullmatch(r"\([^()]*\)", mention.latex):
            return True
        return "=" not in mention.latex and bool(_REASON.search(lead))

    def _is_the_task(self, mention: _Mention) -> bool:
        """Whether it is a sum of the question's own numbers, which is still to be worked out."""
        numbers = regex.findall(_NUMERAL, mention.latex)
        unsolved = regex.fullmatch(r"[\d.]+(?: ?[+*] ?[\d.]+| [-/] [\d.]+)+", mention.latex)
        return bool(unsolved) and set(numbers) <= self._asked

    def _signs_of_an_echo(self, mention: _Mention) -> int:
        """A number of the question may count no new thing, or follow a word such as "after"."""
        lead = statements.before(self._text, mention.start)
        if mention.latex.strip("$\\%") not in self._asked or _STATED.search(lead):
            return 0
        same_word = not mention.next_word or (mention.latex, mention.next_word) in self._phrases
        return same_word + bool(_CIRCUMSTANCE.search(lead))
