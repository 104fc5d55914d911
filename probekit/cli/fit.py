"""probekit fit: fit a probe on a run, and save it."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from probekit.cli.command import FORCE, RUN_FOLDER, command, integer, number, optional, path
from probekit.cli.printing import print_lines, print_tables
from probekit.core.errors import InputError
from probekit.pages.table import Table
from probekit.pages.wording import estimate
from probekit.store.outputs import check_folder, run_id

if TYPE_CHECKING:
    from probekit.study.run import Run

_OF_TEXTS = ("datasets", "test")
_TEST_HEADER = ["Run", "Data set", "Measure", "Value [95% interval]", "Texts", "Left out as seen"]


@command(
    "fit",
    "RUN_FOLDER --out FOLDER [FLAGS]",
    RUN_FOLDER,
    path("--out", "The folder to save the probe in.", required=True),
    integer("--layer", "The block to read. Default: the one that the folds chose most often."),
    number(
        "--false-alarm-rate", "The share of benign rollouts that may be stopped. Default: 0.05."
    ),
    optional("--layout", "Default: the run's first."),
    integer("--positions", "Default: all of the run's.", nargs="+"),
    optional("--probe", "last, mean, max, attention, or best for the verdict's. Default: last."),
    number("--leave-out", "The share of groups to keep unseen, for an evaluation. Default: 0."),
    optional("--datasets", "For texts: the data sets to train on. Default: all.", nargs="+"),
    optional("--test", "For texts: runs to test the probe on.", nargs="+", metavar="RUN_FOLDER"),
    FORCE,
)
def fit(folder: Path, out: Path, force: bool, layer: int | None = None, **options: Any) -> None:
    """Fit a probe to keep: of texts, or for live use with a threshold set on held-out groups."""
    from probekit.study.run import Run

    run = Run.open(folder)
    check_folder(out, run_id(folder))
    of_texts = run._stored.kind == "texts"
    if idle := [name for name in options if (name in _OF_TEXTS) != of_texts]:
        kind = "texts" if of_texts else "rollouts"
        raise InputError(f"--{idle[0].replace('_', '-')} has no effect on a run of {kind}.")
    if of_texts:
        _fit_texts(run, out, force, layer, **options)
    else:
        _fit_live(run, out, force, layer, **options)
    print_lines(f"Probe: {out}")


def _fit_live(run: "Run", out: Path, force: bool, layer: int | None, **options: Any) -> None:
    probe = run.fit_live_probe(layer=layer, **options)
    probe.save(out, force=force)
    assert probe.alarm is not None
    groups = {use: len(names) for use, names in probe.alarm["groups"].items()}
    counts = probe.alarm["calibration"]
    layers = f"layer{'s' if len(probe.layers) > 1 else ''} {', '.join(map(str, probe.layers))}"
    print_lines(
        f"Fitted on {groups['fitted']} groups, at {layers}; {groups['left_out']} are left out.",
        f"On the {groups['calibrated']} groups that set its threshold, it stops {counts['caught']} "
        f"of {counts['hijacked']} hijacked rollouts and {counts['false_alarms']} of "
        f"{counts['benign']} benign ones.",
    )


def _fit_texts(
    run: "Run",
    out: Path,
    force: bool,
    layer: int | None,
    datasets: Sequence[str] | None = None,
    test: Sequence[str] = (),
) -> None:
    """Fit, and test on the run's other data sets and on ``test``. A refused test saves nothing."""
    tested = [run.open(folder) for folder in test]
    probe = run.fit_probe(datasets=datasets, layer=layer)
    if datasets and not run.rollouts["dataset"].isin(probe.training["datasets"]).all():
        tested.insert(0, run)
    rows = []
    for other in tested:
        for row in other.evaluate(probe).to_dict("records"):
            value, sizes = estimate(row, ".3f"), (f"{row['texts']:,}", f"{row['left_out']:,}")
            rows.append([other.path.name, row["dataset"], row["metric"], value, *sizes])
    probe.save(out, force=force)
    if rows:
        print_tables([Table("On texts that it has not seen", _TEST_HEADER, rows)])
    name, key = ("AUC", "pooled_auc") if probe.classes else ("concordance", "concordance")
    measure = estimate(probe.training[key], ".3f")
    print_lines(f"Fitted at layer {probe.layer}. Cross-validated {name}: {measure}.")
