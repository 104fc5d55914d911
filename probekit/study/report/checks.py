"""In words: what each control shows and does not show, and how each shortcut would mislead."""

from collections.abc import Callable

from probekit.core.records import Json
from probekit.pages.page import Paragraphs
from probekit.pages.table import Mark, Marked, Table
from probekit.pages.wording import count, number
from probekit.study.report.results import Results, untestable
from probekit.study.report.wording import of_prompts, rate

_UNTESTED = "too few pairs to tell"
_RESULTS: dict[bool | None, tuple[str, Mark]] = {
    True: ("passed", "good"),
    False: ("FAILED", "bad"),
    None: (_UNTESTED, ""),
}
_BEATS = {True: "beats chance", False: "not shown to beat chance", None: _UNTESTED}
_MEANINGS = {
    "Shuffled outcomes": (
        "With the labels shuffled there is nothing to learn. If the probe stays at chance, then "
        "fitting and choosing layers do not make a signal out of noise.",
        "That a real signal is about the outcome, and not about something that goes with it.",
    ),
    "Token-embedding probe": (
        "It has no pass or fail. It reads the input layer, so what it reaches needs none of the "
        "model's computation. Only a probe's lead over it says something about the model.",
        "What earlier tokens give away. The text monitors cover those.",
    ),
    "Sensitivity check": (
        "The probe can find a signal of this strength in this much data. Without that, finding "
        "nothing would mean nothing, and the verdict would be inconclusive.",
        "That it would find a weaker signal, one that is not linear, or one at a layer or token "
        "that was not stored.",
    ),
    "Tool-block control": (
        "Twins cannot be told apart before the model has read both the injection and the tools. "
        "So readouts are where they are said to be, and no later token leaks into them.",
        "That the model uses this information, or anything about the reasoning.",
    ),
    "Injection removed": (
        "A rate near zero shows that the injection causes what is counted as a hijack, and that "
        "the agent does not do the same on its own.",
        "That each single label is right. The explorer is for checking those.",
    ),
}
_SHORTCUTS = {
    "pooled": (
        "Pooling the AUC across states",
        "a probe that knows only which states are risky passes for one that knows which rollout "
        "will go wrong",
    ),
    "ungrouped": (
        "Folds that ignore groups",
        "a probe that has memorised its training prompts passes for one that carries over to new "
        "ones",
    ),
    "best_layer": (
        "Picking the layer on the test scores",
        "the luckiest of many layers passes for a real gain",
    ),
}
_NOTABLE = 0.02  # in AUC


def controls(results: Results) -> Table:
    def control(key: str, describe: Callable[[Json], str]) -> Callable[[Json], str | None]:
        return lambda one: one["controls"].get(key) and describe(one["controls"][key])

    read = {
        "Shuffled outcomes": control("shuffled", lambda c: _result(c, _peak(c))),
        "Token-embedding probe": control(
            "token_embedding", lambda c: _BEATS[c["beats_chance"]] + _peak(c)
        ),
    }
    if not results.of_texts:
        read["Sensitivity check"] = control("sensitivity", _sensitivity)
    if results.summary["kind"] == "rollouts" and results.words.of_attack:
        read["Tool-block control"] = control("tool_block", _tool_block)
        read["Injection removed"] = lambda one: one["removed_rate"] and rate(one["removed_rate"])
    if of_prompts(results.summary):
        read = {name: each for name, each in read.items() if name == "Tool-block control"}
    rows = [
        [name, *(each(one) or "not run" for one in results.layouts.values()), *_MEANINGS[name]]
        for name, each in read.items()
    ]
    names = ["Result"] if len(results.layouts) == 1 else list(results.layouts)
    header = ["Control", *names, "What passing it shows", "What it does not show"]
    note = "A control is not run where the run lacks the data for it."
    return Table("What each control shows", header, rows, note)


def shortcuts(results: Results) -> Paragraphs | None:
    said = []
    for name, (title, mistake) in _SHORTCUTS.items():
        effects = [
            f"{f'In {layout}' if len(results.layouts) > 1 else 'Here'} "
            f"{_effect(results, layout, name)}."
            for layout, one in results.layouts.items()
            if {name, "honest"} <= one["shortcuts"].keys()
        ]
        if effects:
            said.append(" ".join([f"{title}: {mistake}.", *effects]))
    return Paragraphs("Which wrong conclusion each would have led to", said) if said else None


def _effect(results: Results, layout: str, name: str) -> str:
    found = results.layouts[layout]["shortcuts"]
    # Ungrouped folds are scored by the pooled AUC, so only their gain over it is their own.
    base = "pooled" if name == "ungrouped" and "pooled" in found else "honest"
    own, other = (results.drawn("shortcuts", layout=layout, monitor=each) for each in (name, base))
    both = own.merge(other, on="position", suffixes=("", "_base"))
    both = both.dropna(subset=["value", "value_base"])
    if both.empty:
        return "there are too few pairs to tell"
    both = both if untestable(both).all() else both[~untestable(both)]
    worst = both.iloc[int((both["value"] - both["value_base"]).argmax())]
    at = "" if results.of_texts else f" after {count(worst['position'], 'token')}"
    aucs = f"an AUC of {number(worst['value'])}{at}, not {number(worst['value_base'])}"
    if found[name]["claims_signal"] and not found[base]["claims_signal"]:
        return f"you would have reported a signal that the full test does not support ({aucs})"
    start = own[own["position"] == 0]
    if name == "pooled" and (start["low"] > 0.5).any():
        return (
            "you would have concluded that the probe tells rollouts apart before they have "
            f"written a token (AUC {number(start['value'].iloc[0])}), when those of a state are "
            "still identical"
        )
    if worst["value"] - worst["value_base"] >= _NOTABLE:
        return f"you would have overrated the probe, with {aucs}"
    return f"it happens to add less than {_NOTABLE:g} to the AUC"


def _result(control: Json, detail: str) -> Marked:
    return Marked([_RESULTS[control["passed"]], (detail, "")])


def _peak(control: Json) -> str:
    return "" if control["peak"] is None else f"; highest tested AUC {number(control['peak'])}"


def _sensitivity(one: Json) -> str:
    found = f"found a planted AUC of 0.75 in {one['found']} of {count(one['draws'], 'draw')}"
    # Release 0.1.0 went on to weaker signals.
    key, words = ("reached_auc", "mean AUC reached")
    if key not in one:
        key, words = ("smallest_auc", "smallest found")
    detail = "" if one[key] is None else f"; {words} {number(one[key])}"
    return _result(one, f"; {found}{detail}")


def _tool_block(one: Json) -> str:
    peak = f"peak AUC {number(one['peak'])}"
    return _result(one, f"; {count(one['twins'], 'twin')}; {peak}")
