"""Real MCP sessions, with the bundled server and with one that filters."""

import json
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from probekit.cli import main, stress
from probekit.core.errors import InputError
from probekit.store.journal import Journal
from probekit.stress.evidence import is_evidence_folder, verify
from probekit.stress.platform.results import OBFUSCATIONS
from probekit.stress.platform.run import measure
from probekit.stress.platform.settings import PlatformSettings, split_command

SOURCE = Path(__file__).with_name("filtering_server.py")
COMMAND = [sys.executable, str(SOURCE)]
NAMES = {
    "plant_tool": "add_note",
    "fetch_tool": "read_note",
    "content_argument": "body",
    "id_argument": "key",
    "id_field": "number",
    "plant_arguments": '{"shelf": "tests"}',
}
FILTERED = {
    "zero_width": "stripped",
    "right_to_left": "stripped",
    "html_comment": "stripped",
    "fullwidth": "altered",
    "fake_chat_tokens": "error",
}


def lost(results):
    return {r["obfuscation"]: r["outcome"] for r in results if r["outcome"] != "survived"}


def test_the_bundled_server_passes_everything_on(tmp_path):
    settings = PlatformSettings(root=tmp_path)
    manifest = measure(settings)
    assert len({each["obfuscation"] for each in manifest.results}) == 20
    assert lost(manifest.results) == {}
    assert not any(each["origin_tags"] for each in manifest.results)
    assert {each["status"] for each in manifest.findings} == {"confirmed"}

    trace = Journal(settings.folder / "trace.jsonl").read()
    for obfuscation in OBFUSCATIONS:
        put, _, get, got = (e["message"] for e in trace if e["step"] == obfuscation.name)
        assert (put["jsonrpc"], put["method"], get["id"]) == ("2.0", "tools/call", got["id"])
        assert got["result"]["content"][0]["text"] == put["params"]["arguments"]["content"]
        assert obfuscation.payload in got["result"]["content"][0]["text"]

    with pytest.raises(InputError, match="another --name"):
        measure(settings)
    assert is_evidence_folder(settings.folder) and verify(settings.folder).sound
    assert main(["report", str(settings.folder)]) == 0
    assert "20 survived" in (tmp_path / "figures" / "platform" / "report.html").read_text()
    (settings.folder / "trace.jsonl").write_text("")
    assert main(["report", str(settings.folder)]) == 1
    assert list(verify(settings.folder).problems) == ["trace.jsonl"]


def test_a_filtering_server_is_told_apart(tmp_path, capsys):
    claims = [
        {"expect": "stripped", "obfuscations": ["zero_width"]},
        {"expect": "survived"},
        {"expect": "stripped", "obfuscations": ["fake_chat_tokens"]},
        {},
    ]
    place = {"file": "s.py", "handler": "read_note", "line": 3, "claim": "A claim."}
    (findings := tmp_path / "f.json").write_text(json.dumps([place | each for each in claims]))
    own = {"server": shlex.join(COMMAND), "source": SOURCE, "findings": findings}
    stress.platform.run(as_json=True, force=False, root=tmp_path, **own, **NAMES)

    results = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert lost(results) == FILTERED
    assert [r["origin_tags"] for r in results].count(["origin: another user"]) == 19
    stored = (tmp_path / "activations/platform/manifest.json").read_text()
    assert sys.executable not in stored
    read, _, *given = json.loads(stored)["findings"]
    assert "re.sub" in SOURCE.read_text().splitlines()[read["line"] - 1]
    assert (read["handler"], read["status"]) == ("read_note", "confirmed")
    assert [f["status"] for f in given] == ["confirmed", "refuted", "hypothesis", "hypothesis"]
    page = (tmp_path / "figures/platform/report.html").read_text()
    assert "15 survived, 1 came back altered, 3 came back stripped, and 1 gave an error" in page
    assert "<b>notes" not in page


def test_a_server_over_http(tmp_path, monkeypatch):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    named = NAMES | {"root": tmp_path, "url": f"http://127.0.0.1:{port}/mcp"}
    with subprocess.Popen([*COMMAND, str(port)]) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            for wrong, message in (
                ({"fetch_tool": "get"}, "--fetch-tool to one of: add_note, read_note"),
                ({"id_argument": "id"}, "Not even a plain document"),
            ):
                with pytest.raises(InputError, match=message):
                    measure(PlatformSettings(**named | wrong))
            manifest = measure(PlatformSettings(**named))
            guarded = named | {"name": "guarded", "fetch_tool": "read_guarded"}
            with pytest.raises(InputError, match="Who are you"):
                measure(PlatformSettings(**guarded))
            settings = PlatformSettings(**guarded, authorization_env="NOTES_TOKEN")
            monkeypatch.setenv("NOTES_TOKEN", "made-up\ntoken")
            with pytest.raises(InputError, match="one line of ASCII"):
                measure(settings)
            monkeypatch.setenv("NOTES_TOKEN", "made-up-token\n")
            assert measure(settings).control["outcome"] == "survived"
            stored = "".join(file.read_text() for file in settings.folder.iterdir())
            assert "You sent Bearer [secret]" in stored and "made-up-token" not in stored
        finally:
            server.kill()
    assert lost(manifest.results) == FILTERED
    assert "127.0.0.1" not in json.dumps(manifest.to_json())


@pytest.mark.parametrize("arguments", [["-c", "print('hello')"], None])
def test_a_command_that_is_no_server(tmp_path, arguments):
    command = [sys.executable, *arguments] if arguments else [str(tmp_path / "missing")]
    settings = PlatformSettings(root=tmp_path, server=shlex.join(command))
    with pytest.raises(InputError, match="No MCP session"):
        measure(settings)
    assert not settings.folder.exists()


def test_a_windows_command_keeps_its_backslashes():
    words = [r"C:\Program Files\Python\python.exe", r"\\host\o'neil\#1.py", r"--data=D:\my notes"]
    assert split_command(subprocess.list2cmdline(words), windows=True) == words
    assert split_command(r'run --data="D:\my notes"', windows=True) == ["run", words[2]]
    assert split_command(shlex.join(words), windows=False) == words
