"""Kill a capture at random moments, and check that it still ends with the undisturbed data.

    python -m experiments.durability --kills 20

Any other flag goes to `probekit capture`. Each kill comes after the process has begun to sample,
within about the time of one shard, so kills land in sampling, writing and committing alike.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from probekit.study.store.folder import RunFolder

SMALL = (
    "--model HuggingFaceTB/SmolLM2-135M-Instruct --max-states 24 --rollouts 2 --batch-rows 4 "
    "--max-reasoning-tokens 4 --twin-groups 0 --removed-states 0"
)


def start(command):
    """Start a capture, and return when it begins to sample."""
    process = subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )
    if not any("shards" in line for line in process.stderr):
        raise SystemExit(f"This command failed: {' '.join(command)}")
    return process


def committed(folder):
    """Each committed shard's checksums and time of commit. No shard may be damaged."""
    run = RunFolder.open(folder)
    health = run.health(deep=True)
    if health.damaged:
        raise SystemExit(f"Damaged: {health.damaged}")
    return {
        index: (record["files"], run.shard(index)[0].stat().st_mtime_ns)
        for index, record in health.committed.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=20)
    options, flags = parser.parse_known_args()
    moments = random.Random(0)
    with tempfile.TemporaryDirectory() as root:
        runs = Path(root) / "activations"
        command = [sys.executable, "-m", "probekit", "capture", *SMALL.split(), *flags]
        command += ["--root", root, "--name"]
        process, started = start([*command, "calm"]), time.monotonic()
        process.communicate()
        expected = committed(runs / "calm")
        shard_seconds = (time.monotonic() - started) / len(expected)
        kept, mid_write = {}, 0
        for _ in range(options.kills):
            process = start([*command, "killed"])
            time.sleep(moments.uniform(0, 2 * shard_seconds))
            if process.poll() is not None:
                raise SystemExit("The capture ended before its kill. Give it more states.")
            process.kill()
            process.communicate()
            mid_write += any((runs / "killed").rglob(".partial-*"))
            before, kept = kept, committed(runs / "killed")
            if any(kept.get(index) != shard for index, shard in before.items()):
                raise SystemExit("A committed shard was lost or written again.")
        start([*command, "killed"]).communicate()
        final = committed(runs / "killed")
        same = sum(final[index][0] == files for index, (files, _) in expected.items())
    print(f"{options.kills} kills, {mid_write} of them during a write; {len(kept)} shards by then.")
    print(f"{same} of {len(expected)} shards equal the undisturbed run's, byte for byte.")
    sys.exit(same != len(expected))


if __name__ == "__main__":
    main()
