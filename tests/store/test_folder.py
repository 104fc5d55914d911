"""What the folders of all products share."""

import json
from pathlib import Path

import pytest

from probekit.core.errors import InputError
from probekit.core.settings import Settings
from probekit.defend.folder import Comparison
from probekit.pages.page import figures_folder
from probekit.store import migrate
from probekit.store.folder import changed_settings, read_manifest
from probekit.store.migrate import FORMAT_VERSION
from probekit.stress.folder import PlatformFolder, StressFolder
from probekit.study.store.folder import RunFolder

RELEASED = Path(__file__).parents[1] / "released"


class Later(Settings):
    seed: int = 0
    stops: tuple[str, ...] = ("a",)


def test_a_setting_that_an_old_manifest_lacks_had_its_default():
    assert changed_settings({"seed": 3}, {"seed": 3, "stops": ["a"]}, Later) == []
    changed = changed_settings({"seed": 3}, {"seed": 0, "stops": ["b"]}, Later)
    assert changed == ["seed was 3 and is 0", "stops was ['a'] and is ['b']"]


KINDS = {"captured": RunFolder, "defenses": Comparison, "stress": StressFolder}


@pytest.mark.parametrize(("name", "kind"), KINDS.items())
def test_a_newer_format_and_a_changed_run_are_refused(name, kind, tmp_path):
    manifest = kind.open(RELEASED / "0.1.0" / name).manifest
    folder = kind.create(tmp_path / "now", manifest)
    folder.require_unchanged([])
    with pytest.raises(InputError, match="other settings: the seed differs"):
        folder.require_unchanged(["the seed differs"])
    with pytest.raises(InputError, match=f"format version {FORMAT_VERSION + 1}"):
        kind.create(tmp_path / "later", manifest.replace(format_version=FORMAT_VERSION + 1))


@pytest.mark.parametrize(
    "file", sorted(RELEASED.glob("*/*/manifest.json")), ids=lambda file: "-".join(file.parts[-3:-1])
)
def test_a_typed_manifest_keeps_all_that_was_stored_and_its_checksum(file):
    stored = json.loads(file.read_text())
    folder = KINDS.get(file.parent.name, RunFolder).open(file.parent)
    assert folder.identity == stored.pop("checksum")
    assert folder.manifest.to_json() == migrate.manifest(file, stored)


def test_an_earlier_run_of_the_suite_keeps_its_default_size():
    stored = read_manifest(RELEASED / "0.2.0" / "captured")
    stored["settings"]["states"] = None

    def sizes(manifest):
        settings = migrate.manifest("a run", manifest)["settings"]
        return settings["max_states"], settings["twin_readouts"]

    assert sizes(stored) == (12, 0)
    assert sizes(stored | {"seeds": [0, 1]}) == (None, 0)  # merged
    assert sizes(stored | {"settings": stored["settings"] | {"twin_readouts": 4}}) == (None, 4)


def test_another_products_folder_is_refused():
    with pytest.raises(InputError, match="a stress folder, not a platform folder"):
        PlatformFolder.open(RELEASED / "0.1.0" / "stress")
    with pytest.raises(InputError, match="a defend folder, not a study folder"):
        RunFolder.open(RELEASED / "0.1.0" / "defenses")


def test_where_figures_go(tmp_path, monkeypatch):
    assert figures_folder(Path("root/activations/a")) == Path("root/figures/a")
    assert figures_folder(tmp_path / "alone") == tmp_path / "alone/figures"
    (tmp_path / "activations/a").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "activations/a")
    assert figures_folder(Path()) == tmp_path / "figures/a"
