"""The words and tables of a run of texts."""

from collections.abc import Iterator

from probekit.pages.table import Table
from probekit.pages.wording import count, estimate
from probekit.study.analysis.records import Summary
from probekit.study.report.results import Results, plain, select


def question(summary: Summary) -> str:
    labels = summary["labels"]
    if "positive" in labels:
        return f'Do hidden states tell "{labels["positive"]}" from "{labels["negative"]}"?'
    if "classes" in labels:
        return f"Do hidden states tell {len(labels['classes'])} classes apart?"
    return f"Do hidden states show a number from {labels['lowest']:g} to {labels['highest']:g}?"


def measures(summary: Summary) -> Iterator[str]:
    """What the AUC means for classes or numbers, and the probe's other measure."""
    [layout] = summary["layouts"].values()
    target = layout.get("target") or {}
    if "classes" in target:
        yield "Here an AUC is the mean over the classes, each against the rest."
        yield (
            f"The probe's balanced accuracy is {estimate(target['balanced_accuracy'])}, where "
            f"chance is {1 / len(target['classes']):.2f}."
        )
    elif target:
        yield "Here an AUC is the share of pairs with different numbers that are put in order."
        yield f"The probe's R² is {estimate(target['r_squared'])}."


def sizes(summary: Summary) -> str:
    text = (
        f"The run has {count(summary['rollouts'], 'text')} in {count(summary['groups'], 'group')}"
    )
    if "positive" not in summary["labels"]:
        return f"{text}."
    [layout] = summary["layouts"].values()
    positive = summary["labels"]["positive"]
    return f'{text}, and {layout["counts"]["hijacked"]:,} are labelled "{positive}".'


def class_table(results: Results) -> Table:
    [layout] = results.layouts.values()
    classes = (layout.get("target") or {}).get("classes", ())
    rows = [[plain(one["label"]), f"{one['texts']:,}", estimate(one)] for one in classes]
    return Table("Each class against the rest", ["Class", "Texts", "Probe's AUC"], rows)


def transfer_table(results: Results) -> Table:
    rows = results.transfer
    probe, words = (select(rows, monitor=name).to_dict("records") for name in ("probe", "tfidf"))
    body = [
        [own["train"], own["test"], estimate(own), estimate(rival)]
        for own, rival in zip(probe, words, strict=True)
    ]
    header = ["Trained on", "Tested on", "Probe's AUC", "TF-IDF's AUC"]
    note = "An AUC well below 0.5 means that the direction is reversed in the other data set."
    return Table("Transfer, with 95% intervals", header, body, note, folded=len(body) > 16)
