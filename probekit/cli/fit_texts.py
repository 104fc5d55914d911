"""What `probekit fit` does for a run of texts."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from probekit.cli.printing import print_lines, print_tables
from probekit.pages.table import Table
from probekit.pages.wording import estimate

if TYPE_CHECKING:
    from probekit.study.run import Run


def fit_texts(
    run: "Run", out: Path, datasets: Sequence[str] | None, tests: Sequence[str], force: bool
) -> None:
    """Nothing is saved if a test is refused."""
    others = [run.open(folder) for folder in tests]
    probe = run.fit_probe(datasets=datasets)
    unseen = ~run.rollouts["dataset"].isin(probe.training["datasets"])
    rows = [
        [
            *(each.path.name, row["dataset"], row["metric"], estimate(row, ".3f")),
            *(f"{row[name]:,}" for name in ("texts", "left_out")),
        ]
        for each in ([run] if datasets and unseen.any() else []) + others
        for row in each.evaluate(probe).to_dict("records")
    ]
    probe.save(out, force=force)
    header = ["Run", "Data set", "Measure", "Value [95% interval]", "Texts", "Left out as seen"]
    print_tables([Table("On texts that it has not seen", header, rows)] if rows else [])
    key = "concordance" if "concordance" in probe.training else "pooled_auc"
    measure = f"{'AUC' if probe.classes else 'concordance'}: {estimate(probe.training[key], '.3f')}"
    print_lines(f"Fitted at layer {probe.layer}. Cross-validated {measure}.", f"Probe: {out}")
