"""Only probekit/store writes, renames and deletes."""

import subprocess
import sys

import pytest

from scripts.lint_writes import PACKAGE, faults, writes


def test_no_method_writes_outside_the_store():
    assert faults() == []


@pytest.mark.parametrize(
    "call",
    [
        *("path.unlink()", "path.rename(other)", "path.replace(Path(x))", "x = path.replace(y)"),
        *("path.write_text('')", "open(path, 'w')", "path.open(mode='ab')", "path.open('r+')"),
        *("table.to_csv(path)", "figure.savefig(out / 'a.png')", "zipfile.ZipFile(path, 'w')"),
    ],
)
def test_a_write_is_found(call):
    assert [line for line, _ in writes(f"\n{call}")] == [2]


def test_what_writes_no_file_passes():
    source = "text.replace('a', 'b'); t = t.rename(columns=names); t = t.replace({1: 2})\n"
    source += "path.open('rb'); open('war'); t.to_csv(index=False); b = io.BytesIO(); f.savefig(b)"
    assert not list(writes(source))


@pytest.mark.parametrize(("folder", "refused"), [("study", True), ("store", False)])
def test_ruff_keeps_the_functions_in_the_store(folder, refused):
    command = [sys.executable, "-m", "ruff", "check", f"--stdin-filename=probekit/{folder}/new.py"]
    source = 'import shutil\n\nshutil.rmtree("a")\n'
    done = subprocess.run(command, input=source, cwd=PACKAGE.parent, capture_output=True, text=True)
    assert (done.returncode, "TID251" in done.stdout) == (refused, refused)
