"""The files, functions and commands that the docs name exist. `make docs` checks their links."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from probekit.cli.parser import build_parser

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("*/README.md")])
PAGES = [page for page in PAGES if not page.parent.name.startswith(".")]
SOURCE = re.compile(r"(?<![\w/.-])((?:probekit|tests|experiments)/[\w./-]*[\w/])(?::([\w.]*\w))?")


def missing_sources(text):
    """Each path that is not there, and each `path.py:name` that its file does not define."""
    missing = []
    for found in SOURCE.finditer(text):
        path, names = ROOT / found[1], found[2].split(".") if found[2] else []
        if not path.exists() or not all(defines(path, name) for name in names):
            missing.append(found[0])
    return missing


def defines(path, name):
    definition = rf"^\s*(def|class) {name}\b|^{name}\b.* = "
    return re.search(definition, path.read_text(encoding="utf-8"), re.MULTILINE)


def shell_commands(text):
    blocks = "\n".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).replace("\\\n", "")
    lines = re.findall(r"^probekit (.*)", blocks, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def test_every_source_path_and_function_in_the_docs_exists():
    missing = {page.name: missing_sources(page.read_text(encoding="utf-8")) for page in PAGES}
    assert not any(missing.values()), missing


def test_a_wrong_path_or_function_is_noticed():
    text = (
        "`probekit/core/errors.py:InputError`, `probekit/core/errors.py:Gone` and probekit/gone.py."
    )
    assert missing_sources(text) == ["probekit/core/errors.py:Gone", "probekit/gone.py"]


def test_every_page_that_the_code_names_exists():
    files = [*ROOT.glob("probekit/**/*.py"), *ROOT.glob("experiments/*.py")]
    files += ROOT.glob("experiments/*.toml")
    text = "\n".join(file.read_text(encoding="utf-8") for file in files)
    named = set(re.findall(r"\bdocs/[\w/-]+\.md", text))
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_every_example_command_parses():
    parser = build_parser()
    commands = [line for page in PAGES for line in shell_commands(page.read_text(encoding="utf-8"))]
    assert len(commands) > 40
    for arguments in commands:
        parser.parse_args(arguments)
    with pytest.raises(SystemExit):
        parser.parse_args(["run", "--no-such-flag"])


def test_the_generated_reference_has_the_flags_of_a_nested_command(capsys):
    hook = runpy.run_path(str(ROOT / "docs" / "_hooks" / "reference.py"))
    page = hook["on_page_markdown"]("<!-- generated: commands -->")
    section = page.split("## probekit stress platform\n")[1].split("\n## ")[0]
    with pytest.raises(SystemExit):
        build_parser().parse_args(["stress", "platform", "--help"])
    flags = set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE))
    assert "--plant-tool" in flags
    assert set(re.findall(r"^\| <code>(--[\w-]+)", section, re.MULTILINE)) == flags
