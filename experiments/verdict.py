"""Recompute a study's verdicts from its stored scores, with no model.

    python experiments/verdict.py activations/no_window

The sensitivity check needs hidden states, so its stored result is taken. The exit status is 1 if a
verdict differs from the stored one.
"""

import sys
from pathlib import Path

from probekit.pages.wording import estimate
from probekit.stats.verdict import ALPHA
from probekit.study.analysis.labels import MANY_UNKNOWN
from probekit.study.analysis.pilot import Pilot, PilotLayout


def main(folder: Path) -> int:
    run, agree = Pilot(folder), True
    summary = run.summary
    alpha = summary["growth"]["alpha"] if "growth" in summary else ALPHA
    for name, stored in summary["layouts"].items():
        verdict = PilotLayout(run, name, summary["analysis"]["margin"], alpha).own
        found = verdict.kind(bool((stored["controls"]["sensitivity"] or {}).get("passed")))
        print(f"{name}: {found} (stored: {stored['verdict']})")
        # With many unknown outcomes, the stored verdict also rests on fits under other labels.
        withheld = stored["verdict"] == "inconclusive" and stored["unknown"]["share"] > MANY_UNKNOWN
        agree &= found == stored["verdict"] or withheld
        for stretch in verdict.stretches:
            tokens = f"{stretch.positions[0]} to {stretch.positions[-1]} tokens"
            print(f"  {tokens:>18}: lead {estimate(stretch.interval(), '+.3f')}")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
