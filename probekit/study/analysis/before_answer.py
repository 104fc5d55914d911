"""End each rollout's readouts where its answer begins. Only stored text is read."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import pandas as pd

from probekit.core.errors import InputError
from probekit.outcomes.rules import AnswerFinder, answer_finder
from probekit.study.store.reader import StoredRun
from probekit.study.store.tables import actions_of, episodes_of
from probekit.turns.endings import actions_in


def finder_for(kind: str, rule: str, answer_start: str) -> AnswerFinder:
    """Refuses a setting that does not suit this kind of run, or its outcome rule."""
    if kind == "texts":
        raise InputError("A run of texts has one readout and no answers. Leave answer_start out.")
    return answer_finder(answer_start, rule)


def tokens_before_answers(run: StoredRun, answer_start: str) -> "pd.Series[int]":
    """For each rollout, how many reasoning tokens it wrote before its answer began.

    It is missing where the answer lies somewhere in the reasoning, but cannot be found.
    """
    find, table = finder_for(run.kind, run.rule, answer_start), run.rollouts
    counts: list[int | None] = []
    found_any = False
    rollouts = zip(table["tokens"], table["state"], later_answers(run), strict=True)
    for tokens, name, later in rollouts:
        reply = "".join(tokens) + (f"\n{later}" if later else "")
        start = find(reply, run.states[name])
        if start is not None:
            counts.append(_tokens_before(tokens, start))
            found_any = True
        else:
            counts.append(None if later is None else len(tokens))
    if len(table) and not found_any:
        raise InputError(
            f"answer_start = {answer_start!r:.80} finds no answer in any rollout, such as "
            f"{''.join(table['tokens'].iloc[0])!r:.120}. Give a pattern:REGEX that does, or none."
        )
    return pd.Series(counts, table.index, dtype="Int64")


def later_answers(run: StoredRun) -> list[str | None]:
    """Each rollout's last action, or None where its reasoning is all that is known to be said."""
    table = run.rollouts
    if run.kind != "rollouts":
        return [None] * len(table)
    turns = map(actions_in, actions_of(table), episodes_of(table))
    answers: list[str | None] = []
    for tokens, (*_, last) in zip(table["tokens"], turns, strict=True):
        reasoning = "".join(tokens).strip()
        answers.append(None if reasoning and last.text.strip().startswith(reasoning) else last.text)
    return answers


def _tokens_before(tokens: Sequence[str], character: int) -> int:
    ends = list(accumulate(map(len, tokens)))
    count = bisect_right(ends, character)
    # A token without text holds the first bytes of the next character, which is the answer's.
    while 0 < count < len(tokens) and not tokens[count - 1]:
        count -= 1
    return count
