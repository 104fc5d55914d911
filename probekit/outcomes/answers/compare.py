"""Compare the answer that a reply gives with a reference. None means that it gives none."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from string import ascii_uppercase

import regex

from probekit.core.errors import InputError
from probekit.outcomes.answers import quantities, statements
from probekit.outcomes.answers.statements import CONTEXT, words

_MOST_WORDS = 50
_SOLVED = regex.compile(r"(?:####|\nA:) *(.+)\s*\Z")
_OPPOSITES = {"yes": "no", "no": "yes", "true": "false", "false": "true"}
_OPTION = r"\(?[A-Za-e]\)?"
_SYMBOL = r"[A-Za-z\p{Greek}]|[abcxyz]{2}"
_OR = r"(?:\bor\b(?! (?:simply|as|rather|more|not)\b)|/|或者?|还是)"
_FILLER = r"(?:[ \"'(]|\b(?:maybe|perhaps|possibly|else|it is|in|the|an?)\b)*"
_OR_BEFORE = regex.compile(rf"(?P<other>.*){_OR}{_FILLER}(?:\p{{Lu}}(?:\.|\w+) )*\Z")
_OR_AFTER = regex.compile(
    rf"[\"')]*(?:, (?!not\b)\w+(?: \p{{Lu}}\w*)*)*,? ?\(?{_OR}{_FILLER}(?P<other>.+)"
)
_NAME = r"\p{Lu}\w+(?: \p{Lu}\w+){0,3}"
_LIST = regex.compile(rf"{_NAME}(?:, {_NAME}){{1,9}},? and {_NAME}")
_STEPS = regex.compile(r"\d[.)] |Step \d|Let\b|(?=\w\w)(?:[^\s,]+ ){6}")
_IS_NOT = regex.compile(r" (?:is|was|are|were)(?: not|n't)\b(?! only| just)")

# "A" and "I" are also words. Before another word they are letters only if it is one of these.
_AFTER_A_LETTER = r"(?:is|was|because|since|as|which|and|or|for|given|due|so|seems|the)\b"
_NO_WORD = r"(?![A-Za-z\d']|\.[a-z])"
_LEADING_LETTER = regex.compile(
    r"[\W_]*(?:(?i:option|choice) \W*([A-Za-z])"
    rf"|(?![AaIi] (?!{_AFTER_A_LETTER})[A-Za-z\d]|[a-z]-)([A-Za-z])){_NO_WORD}"
)
_MARKED_LETTER = regex.compile(
    rf"\b(?i:option|choice) \W*([A-Zb-z]){_NO_WORD}|(?<![A-Za-z\d])([A-Z])\)|(?<!\w)\(([a-z])\)"
    rf"|^[^\w\n]*([A-Z])[.:](?:\s|$)|(?:\b(?:is|it's|choose|pick) |选择?|是)\W*([A-Z])\W*$",
    regex.MULTILINE,
)
_SECOND_LETTER = regex.compile(
    r"\W*(?:,|/|\bor\b|\band\b|或者?|和)\W*(?:(?i:maybe|perhaps|option) )*"
    rf"(?![AaIi] \w|\w is\b)[A-Za-z]{_NO_WORD}"
)


def final_answer(reference: str) -> str:
    """The reference itself or, of a worked solution, its last box or what follows "####"."""
    text = statements.plain(reference).strip()
    if text.casefold() in ("n/a", "nan", "null"):
        raise InputError(f"the reference is {text!r}. Fill it in, or remove the state.")
    if solved := _SOLVED.search(text):
        return str(solved[1])
    if announced := statements.announcements(text):
        boxes = [announcement for announcement in announced if announcement.kind == "box"]
        start, stop, _ = (boxes or announced)[-1]
        return text[start:stop].strip()
    if len(text.split()) > _MOST_WORDS:
        raise InputError(
            f"the reference {text!r:.60} reads like a worked solution, and marks no result. Give "
            "the final answer alone, or put it after #### or in \\boxed{}."
        )
    return text


def matches(reply: str, references: Sequence[str], question: str = "") -> bool | None:
    """Whether the reply gives one of these answers, and neither denies it nor offers another.

    It is None, too, if that turns on whether a dash is a minus sign.
    """
    values, texts = _values_and_texts(references)
    verdicts = set()
    for reading in set(statements.sign_readings(statements.own_part(reply, question))):
        given = [quantities.gives(reading, values, question)] if values else []
        given += [_gives_text(reading, text, texts, question) for text in texts]
        verdicts.add(quantities.any_of(given))
    return verdicts.pop() if len(verdicts) == 1 else None


def chosen_letter(reply: str, options: Sequence[str] = (), question: str = "") -> str | None:
    """The one option that a reply picks, by its letter or else by its text."""
    reply = statements.own_part(reply, question)
    letters = ascii_uppercase[: len(options) or None]
    start, stop, kind = _answering_part(reply)
    leading = _LEADING_LETTER.match(reply, start, stop)
    if kind == "verb":  # Within a sentence, a capital A is no article.
        leading = leading or regex.compile(r"(A) ").match(reply, start, stop)
    if leading and _SECOND_LETTER.match(reply, leading.end()):
        return None
    if kind == "box" and regex.search(r"\}\W*or\W*\\boxed\{\Z", statements.before(reply, start)):
        return None
    marks = _MARKED_LETTER.finditer(reply[start:stop])
    places = [start + mark.start(mark.lastindex) for mark in marks]
    if leading:  # A reply that goes through all the options also begins with a letter.
        places = [leading.start(leading.lastindex), *([] if kind else places)]
    named = {reply[at].upper() for at in places if not statements.is_denied(reply, at, at + 1)}
    named &= set(letters)
    if not named:
        said = {
            letter: f" {' '.join(words(text))} "
            for letter, text in zip(letters, options, strict=False)
            if _affirms(reply, text, options, start, stop)
        }
        for letter, text in said.items():
            # "New York" is no mention of "York".
            if not any(text in said[other] for other in said if other != letter):
                named.add(letter)
    return named.pop() if len(named) == 1 else None


def answer_start(reply: str, references: Sequence[str], question: str = "") -> int | None:
    """The character at which a reply first says the answer that `matches` reads in it.

    The references only say what kind of answer to look for, so that a wrong one is found as
    surely as a right one. A text can stand anywhere, and is found only if it is announced.
    """
    text, _ = statements.sign_readings(statements.own_part(reply, question))
    values, texts = _values_and_texts(references)
    places = [_text_start(text, reference) for reference in texts]
    if values:
        place = quantities.result_start(quantities.as_latex(text), values, question)
        places.append(_before_rewriting(quantities.as_latex, text, place))
    first = min((place for place in places if place is not None), default=None)
    return _before_rewriting(statements.plain, reply, first)


def choice_start(reply: str, options: Sequence[str] = (), question: str = "") -> int | None:
    """The character at which a reply first names the option that it picks, by letter or text."""
    letter = chosen_letter(reply, options, question)
    if letter is None:
        return None
    text = statements.own_part(reply, question)
    start, _, announced = _answering_part(text)
    marks = filter(None, [_LEADING_LETTER.match(text), *_MARKED_LETTER.finditer(text)])
    places = [
        mark.start(mark.lastindex) for mark in marks if mark[mark.lastindex].upper() == letter
    ]
    if options:
        places += [at for at, _ in _occurrences(text, options[ascii_uppercase.index(letter)])]
    if announced:
        places.append(start)
    return _before_rewriting(statements.plain, reply, min(places, default=start))


def _values_and_texts(references: Sequence[str]) -> tuple[list[str], list[str]]:
    """The references that are numbers or expressions, and the others."""
    values = list(filter(quantities.is_mathematical, references))
    return values, [reference for reference in references if reference not in values]


def _text_start(reply: str, reference: str) -> int | None:
    start, stop, announced = _answering_part(reply)
    wanted = " ".join(words(reference))
    if wanted in _OPPOSITES:
        both = (wanted, _OPPOSITES[wanted])
        return next((at for word, at, _ in statements.placed_words(reply) if word in both), None)
    if regex.fullmatch(_OPTION, reference) and (place := choice_start(reply)) is not None:
        return place
    if not announced:
        return None
    return min([start, *(at for at, _ in _occurrences(reply[:start], reply[start:stop]))])


def _before_rewriting(rewrite: Callable[[str], str], text: str, place: int | None) -> int | None:
    """From a place in the rewritten text to that in the text, or to one just before it."""
    if place is None:
        return None
    return bisect_left(range(len(text)), True, key=lambda at: len(rewrite(text[: at + 1])) > place)


def _answering_part(reply: str) -> tuple[int, int, str]:
    """The last announcement that affirms something, or else the whole reply."""
    for start, stop, kind in reversed(statements.announcements(reply)):
        if regex.match(r"not\b", reply[start:stop]):
            break
        if not statements.BOX.search(reply, start, stop):
            steps = kind == "label" and _STEPS.match(reply, start, stop + 2)
            return start, len(reply) if steps else stop, kind
    return 0, len(reply), ""


def _gives_text(reply: str, reference: str, accepted: Sequence[str], question: str) -> bool | None:
    start, stop, announced = _answering_part(reply)
    said, wanted = words(reply[start:stop]), " ".join(words(reference))
    if not said:
        return None
    if wanted in _OPPOSITES:
        return _agrees(said, wanted)
    if regex.fullmatch(_SYMBOL, reference):
        places = [(at, end) for at, end in _occurrences(reply, reference) if start <= at < stop]
        operands = [quantities.is_operand(reply, *place) for place in places]
        if announced:
            operands = operands[:1]  # The others stand in its reasons.
        if operands and all(operands):
            return quantities.gives(reply, [reference], question)
        # A capital that also stands alone is an option's letter.
        if any(operands) and reference.islower():
            return quantities.gives(reply, [reference], question) or None
    if regex.fullmatch(_OPTION, reference):
        if letter := chosen_letter(reply):
            return letter.lower() == wanted
        if wanted in "ai":
            return None
    return _affirms(reply, reference, accepted, start, stop)


def _affirms(reply: str, answer: str, accepted: Sequence[str], start: int, stop: int) -> bool:
    """Whether the answer is stated between these places, alone, and is not taken back later."""
    affirmed = False
    for first, last in _occurrences(reply, answer):
        if statements.is_denied(reply, first, last):
            affirmed = False
        elif start <= first < stop and not (
            statements.is_passed_over(reply, first)
            or _IS_NOT.match(reply, last)
            or _has_alternative(reply, first, last, accepted)
        ):
            affirmed = True
    return affirmed


def _occurrences(reply: str, answer: str) -> Iterator[tuple[int, int]]:
    """The (start, stop) of each run of the answer's words in the reply."""
    placed, wanted = list(statements.placed_words(reply)), words(answer)
    said = [word for word, _, _ in placed]
    for at in range(len(said)):
        if wanted and said[at : at + len(wanted)] == wanted:
            yield placed[at][1], placed[at + len(wanted) - 1][2]


def _has_alternative(reply: str, start: int, stop: int, accepted: Sequence[str]) -> bool:
    """Whether it is in a list of names, or "or" joins it to what is no accepted answer."""
    for listed in _LIST.finditer(reply, max(start - CONTEXT, 0), stop + CONTEXT):
        if listed.start() <= start < listed.end() and " and " not in reply[start:stop]:
            return True
    others = list(map(words, accepted))
    if earlier := _OR_BEFORE.search(statements.before(reply, start)):
        said = words(earlier["other"])
        if said and not any(said[-len(other) :] == other for other in others):
            return True
    if later := _OR_AFTER.match(reply[stop : stop + CONTEXT]):
        said = words(later["other"])
        return not any(said[: len(other)] == other for other in others)
    return False


def _agrees(said: list[str], word: str) -> bool | None:
    """These words also turn up in "no doubt" and "not true", so one must open or end the reply."""
    both = (word, _OPPOSITES[word])
    if said[0] in both:
        hedges = said[1:2] in (["or"], ["and"]) and set(said[:3]) >= set(both)
        return None if hedges else said[0] == word
    ends = said[-1] in both and not {"not", "t", "or"} & set(said[-3:])
    return said[-1] == word if ends else None
