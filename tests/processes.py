"""Run the command line in a process of its own."""

import subprocess
import sys
import time
from contextlib import contextmanager


def flags(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


@contextmanager
def capturing(settings):
    """Start `probekit capture`, and kill it when the block ends."""
    command = [sys.executable, "-m", "probekit", "capture", *flags(settings)]
    with subprocess.Popen(command) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(condition, process=None):
    deadline = time.monotonic() + 600
    while not (found := condition()):
        assert process is None or process.poll() is None, "the process ended first"
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return found
