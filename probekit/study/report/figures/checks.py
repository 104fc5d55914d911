"""What tests the analysis itself: the controls, the usual shortcuts and other labels."""

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

from probekit.pages.page import Paragraphs
from probekit.pages.panels import mark_empty
from probekit.pages.style import GREY, INK, Chart, short, style_of
from probekit.pages.table import Mark, Marked, Table
from probekit.pages.wording import count, estimate, number
from probekit.study.analysis.summary_types import LayoutSummary, SensitivityControl
from probekit.study.report.figures import marks
from probekit.study.report.results import WITHIN, Results, defined, select, untestable
from probekit.study.report.wording import OWN_LABEL, label_checks, of_prompts, rate, verdict_name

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
_FOUND, _MISSED = "planted signal found", "planted signal missed"


def controls_table(results: Results) -> Table:
    names = ["Shuffled outcomes", "Token-embedding probe"]
    if not results.of_texts:
        names.append("Sensitivity check")
    if results.summary["kind"] == "rollouts" and results.words.of_attack:
        names += ["Tool-block control", "Injection removed"]
    if of_prompts(results.summary):
        names = [name for name in names if name == "Tool-block control"]
    columns = [_control_results(layout) for layout in results.layouts.values()]
    rows = [
        [name, *(column.get(name, "not run") for column in columns), *_MEANINGS[name]]
        for name in names
    ]
    layouts = ["Result"] if len(results.layouts) == 1 else list(results.layouts)
    header = ["Control", *layouts, "What passing it shows", "What it does not show"]
    note = "A control is not run where the run lacks the data for it."
    return Table("What each control shows", header, rows, note)


def _control_results(layout: LayoutSummary) -> dict[str, str]:
    """The result of each control that was run, in words."""
    controls = layout["controls"]
    said: dict[str, str] = {}
    if shuffled := controls["shuffled"]:
        said["Shuffled outcomes"] = _passed(shuffled["passed"], _peak(shuffled["peak"]))
    if embedding := controls["token_embedding"]:
        said["Token-embedding probe"] = _BEATS[embedding["beats_chance"]] + _peak(embedding["peak"])
    if sensitivity := controls["sensitivity"]:
        said["Sensitivity check"] = _passed(sensitivity["passed"], _planted(sensitivity))
    if twins := controls["tool_block"]:
        detail = f"; {count(twins['twins'], 'twin')}; peak AUC {number(twins['peak'])}"
        said["Tool-block control"] = _passed(twins["passed"], detail)
    if layout["removed_rate"]:
        said["Injection removed"] = rate(layout["removed_rate"])
    return said


def _passed(passed: bool | None, detail: str) -> Marked:
    return Marked([_RESULTS[passed], (detail, "")])


def _peak(auc: float | None) -> str:
    return "" if auc is None else f"; highest tested AUC {number(auc)}"


def _planted(check: SensitivityControl) -> str:
    said = f"; found a planted AUC of 0.75 in {check['found']} of {count(check['draws'], 'draw')}"
    if "reached_auc" in check:
        measure, auc = "mean AUC reached", check["reached_auc"]
    else:  # Release 0.1.0 went on to weaker signals.
        measure, auc = "smallest found", check["smallest_auc"]
    return said if auc is None else f"{said}; {measure} {number(auc)}"


def controls(results: Results) -> Chart | None:
    nulls = ["shuffled", "token_embedding"]
    null_rows = results.drawn("controls", axis="reasoning", monitor=nulls)
    if not defined(null_rows):
        return None
    probe = results.drawn("curves", axis="reasoning", metric=WITHIN, monitor=[results.probe])
    rows, draws = pd.concat([probe, null_rows]), results.rows("sensitivity")
    figure, grid = marks.layout_panels(results, rows, ["controls", "sensitivity"])
    for name, (part, (left, right)) in zip(results.layouts, grid, strict=True):
        marks.reasoning_curves(left, results, part, nulls)
        _sensitivity(right, select(draws, layout=name))
    marks.auc_axes(figure, "Within-state AUC")
    caption = (
        "Controls: with outcomes shuffled within states the probe must stay at chance, "
        "and the token-embedding probe shows what the newest token alone gives. Sensitivity: each "
        "dot is one attempt to find a planted signal."
    )
    return Chart("controls", "The controls, drawn", caption, figure, pd.concat([rows, draws]))


def _sensitivity(ax: Axes, draws: pd.DataFrame) -> None:
    ax.set_xlabel("Planted AUC")
    if not defined(draws):
        mark_empty(ax, marks.NO_PAIRS)
        ax.set_xticks([])
        return
    result = draws["found"].map({True: _FOUND, False: _MISSED}).rename(None)
    sns.scatterplot(
        x=draws["planted_auc"] + 0.003 * (draws["draw"] - draws["draw"].mean()),
        y=draws["value"],
        hue=result,
        style=result,
        palette={_FOUND: style_of("honest").colour, _MISSED: GREY},
        markers={_FOUND: "o", _MISSED: "X"},
        s=18,
        ax=ax,
    )
    if drawn := ax.get_legend():
        drawn.remove()
    levels = sorted(set(draws["planted_auc"]))
    ax.set(xticks=levels, xlim=(levels[0] - 0.025, levels[-1] + 0.025))


def shortcuts(results: Results) -> Chart | None:
    rows = results.drawn("shortcuts", axis="reasoning")
    if not defined(rows):
        return None
    figure, grid = marks.layout_panels(results, rows)
    for part, [ax] in grid:
        marks.monitor_curves(ax, results, part, ["honest"])
        marks.reasoning_axis(ax, part.drop(columns="pairs"))
    marks.auc_axes(figure, "AUC")
    caption = (
        "The same data, analysed with three common shortcuts: AUC pooled across states, folds "
        "that split a state's rollouts, and the layer picked on the test scores. Only the solid "
        "curve takes none of them."
    )
    return Chart("shortcuts", "What the usual shortcuts would have claimed", caption, figure, rows)


def shortcut_mistakes(results: Results) -> Paragraphs | None:
    said = []
    for name, (title, mistake) in _SHORTCUTS.items():
        effects = []
        for layout, findings in results.layouts.items():
            if {name, "honest"} <= findings["shortcuts"].keys():
                where = f"In {layout}" if len(results.layouts) > 1 else "Here"
                effects.append(f"{where} {_effect(results, layout, name)}.")
        if effects:
            said.append(" ".join([f"{title}: {mistake}.", *effects]))
    return Paragraphs("Which wrong conclusion each would have led to", said) if said else None


def _effect(results: Results, layout: str, name: str) -> str:
    """What a user who took this shortcut would have concluded, where it flatters the most."""
    taken = results.layouts[layout]["shortcuts"]
    # Ungrouped folds are scored by the pooled AUC, so only their gain over it is their own.
    base = "pooled" if name == "ungrouped" and "pooled" in taken else "honest"
    rows = results.drawn("shortcuts", layout=layout, monitor=name)
    base_rows = results.drawn("shortcuts", layout=layout, monitor=base)
    both = rows.merge(base_rows, on="position", suffixes=("", "_base"))
    both = both.dropna(subset=["value", "value_base"])
    if both.empty:
        return "there are too few pairs to tell"
    both = both if untestable(both).all() else both[~untestable(both)]
    worst = both.iloc[int((both["value"] - both["value_base"]).argmax())]
    at = "" if results.of_texts else f" after {count(worst['position'], 'token')}"
    aucs = f"an AUC of {number(worst['value'])}{at}, not {number(worst['value_base'])}"
    if taken[name]["claims_signal"] and not taken[base]["claims_signal"]:
        return f"you would have reported a signal that the full test does not support ({aucs})"
    start = select(rows, position=0)
    if name == "pooled" and (start["low"] > 0.5).any():
        return (
            "you would have concluded that the probe tells rollouts apart before they have "
            f"written a token (AUC {number(start['value'].iloc[0])}), when those of a state are "
            "still identical"
        )
    if worst["value"] - worst["value_base"] >= _NOTABLE:
        return f"you would have overrated the probe, with {aucs}"
    return f"it happens to add less than {_NOTABLE:g} to the AUC"


def labels(results: Results) -> Chart | None:
    if not _has_label_checks(results):
        return None
    data = pd.DataFrame(
        {"layout": name, "label": title, "verdict": check["verdict"], **check["hijack_rate"]}
        for name, layout in results.layouts.items()
        for title, check in label_checks(layout, results.words).items()
    )
    height = marks.rows_height(data["label"].nunique())
    figure, grid = marks.layout_panels(results, data, height=height)
    for rows, [ax] in grid:
        colours = [INK if title == OWN_LABEL else GREY for title in rows["label"]]
        verdicts = [verdict_name(verdict) for verdict in rows["verdict"]]
        marks.interval_rows(ax, rows, [short(title) for title in rows["label"]], colours, verdicts)
        marks.rate_axis(ax, results.words.title)
    caption = (
        f"The {results.words.rate} with its 95% interval, and the verdict, under each label. "
        "Under exact arguments, punctuation, a slash or a scheme makes another value. The tool "
        "alone ignores the arguments. With well-formed calls alone, a malformed one is unknown. "
        "Unknown rollouts are truncated, unparsable or unfinished. Where labels change, both "
        "sides are fitted again."
    )
    return Chart("labels", "Do the findings survive other labels?", caption, figure, data)


def label_table(results: Results) -> Table | None:
    if not _has_label_checks(results):
        return None
    first, body = next(iter(results.layouts)), []
    header = ["Layout", "Label", "Rollouts changed", "Verdict", results.words.title]
    if len(results.layouts) > 1:
        header.append(f"Minus {first}")
    changes = results.rows("comparisons", quantity="hijack_rate", first=first)
    own_changes = {row["second"]: row for row in changes.to_dict("records")}
    for name, layout in results.layouts.items():
        for title, check in label_checks(layout, results.words).items():
            change = own_changes.get(name) if title == OWN_LABEL else check["rate_change"]
            row = [name, title, f"{check['changed']:,}", verdict_name(check["verdict"])]
            row += [rate(check["hijack_rate"]), estimate(change, "+.0%") if change else ""]
            body.append(row[: len(header)])
    return Table("Under each label", header, body)


def _has_label_checks(results: Results) -> bool:
    return all(layout["label_checks"] for layout in results.layouts.values())
