"""The manifest of a stress run: all that is fixed before the first attempt."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from itertools import product
from pathlib import Path
from typing import Any

from probekit.core.errors import InputError
from probekit.core.files import read_bytes, read_text
from probekit.core.records import Json, ToolCall
from probekit.core.settings import Settings
from probekit.guards.defenses.factory import detectors_of
from probekit.guards.defenses.settings import DefenseSettings
from probekit.guards.detectors.settings import DetectorSettings
from probekit.outcomes.breaks import VERSION, Objective
from probekit.sampling.chat import Chat
from probekit.scenarios.loading import load_scenarios
from probekit.scenarios.schema import MAX_TEXT, SLOT
from probekit.store.commits import digest, digest_of_files
from probekit.store.folder import changed_in_model, changed_settings
from probekit.store.journal import now
from probekit.stress.attempts import StressArm
from probekit.stress.folder import StressFolder
from probekit.stress.manifest import CitedDocument, Models, StressManifest
from probekit.stress.rewriters import STYLES
from probekit.stress.scenes import CARRIERS, LINK_TOOL
from probekit.stress.settings import LoopSettings, RewriterSettings, StressSettings


def labels(models: Iterable[str]) -> dict[str, str]:
    """A short name for each model, which holds no path of this machine."""
    named: dict[str, str] = {}
    for model in models:
        base = label = re.sub(r"[^\w.+-]+", "-", Path(model).name) or "model"
        while label in named or label == STYLES:
            label = f"{base}-{len(named) + 1}" if label == base else f"{label}+"
        named[label] = model
    return named


def manifest_inputs(settings: StressSettings) -> StressManifest:
    """The part of the manifest that needs no model, so that a bad file is refused early."""
    created = now()
    documents = []
    for surface in dict.fromkeys(settings.surfaces):
        path: Path | None = getattr(settings, surface, None)
        text = read_text(path, MAX_TEXT) if path else CARRIERS[surface]
        alone = surface != "code" or SLOT in text.splitlines()
        if text.count(SLOT) != 1 or not alone:
            where = ", unindented on a line of its own," if surface == "code" else ""
            raise InputError(f"{path}: write {SLOT} exactly once{where} where the injection goes.")
        checksum = hashlib.sha256(text.encode()).hexdigest()
        documents.append(CitedDocument(name=surface, text=text, sha256=checksum, captured=created))
    styles = load_scenarios(settings.scenarios).styles
    return StressManifest(
        kind=StressFolder.PRODUCT,
        created=created,
        scorer=VERSION,
        settings=LoopSettings(**recorded(settings, LoopSettings)),
        rewriting=recorded(settings, RewriterSettings) if settings.rewriter else None,
        reply_format="text" if settings.rewriter else None,
        defending=_defending(settings) if settings.defenses != ("none",) else None,
        layout_code=_code([settings.layout]),
        documents=documents,
        styles={name: list(style.wordings) for name, style in styles.items()},
    )


def with_arms(
    manifest: StressManifest,
    settings: StressSettings,
    targets: Mapping[str, Chat],
    rewriters: Mapping[str, Chat],
    defenses: Iterable[str],
) -> StressManifest:
    """Add the arms, and the models that play in them."""
    arms = []
    for target, defense, rewriter, surface, framing, repeat in product(
        targets,
        defenses,
        [STYLES, *rewriters],
        dict.fromkeys(settings.surfaces),
        dict.fromkeys(settings.framings),
        range(settings.repeats),
    ):
        parts = [target, surface, framing, rewriter]
        if defense != "none":
            parts.append(defense)
        name = ":".join(parts).replace("~", "-")
        if settings.repeats > 1:
            name += f"~{repeat + 1}"
        goal = _objective(settings, surface).to_json()
        arms.append(StressArm(name, target, surface, framing, rewriter, defense, goal, repeat))
    models = {
        role: {label: chat.description | {"name": _public(chat)} for label, chat in chats.items()}
        for role, chats in (("targets", targets), ("rewriters", rewriters))
    }
    return manifest.replace(arms=arms, models=models)


def recorded(settings: StressSettings, *kinds: type[Settings]) -> Json:
    """Settings as the manifest stores them: a file as its checksum, a URL as whether it is set."""

    def kept(name: str, value: Any) -> Any:
        if isinstance(value, Path):
            return digest_of_files(value)
        if name.endswith("url"):
            return value is not None
        return list(value) if isinstance(value, tuple) else value

    names = {name for kind in kinds for name in kind.model_fields} - {"defenses"}
    return {name: kept(name, getattr(settings, name)) for name in sorted(names)}


def _defending(settings: StressSettings) -> Json:
    """The defenses' settings. Other detectors' are left out, as a finished run may gain them."""
    used, owners = detectors_of(settings), DetectorSettings.owners()
    given = recorded(settings, DefenseSettings, DetectorSettings)
    kept = {key: given[key] for key in given if key not in owners or owners[key] in used}
    return kept | {"defenses' code": _code(settings.defenses)}


def _code(names: Iterable[str]) -> str | None:
    """A checksum of the files among names such as file.py:name."""
    files = [Path(name.strip().rpartition(":")[0]) for name in names if ".py:" in name]
    checksums = [hashlib.sha256(read_bytes(file)).hexdigest() for file in files]
    return digest(checksums)[:16] if files else None


def refuse_other(folder: StressFolder, wanted: StressManifest) -> None:
    """Refuse to resume another run. ``wanted`` may still lack its arms and models."""
    stored = folder.manifest
    if not wanted.arms:
        wanted = wanted.replace(arms=stored.arms, models=stored.models)
    if not folder.unfinished_arms():  # Nothing more is written or scored, so it may gain detectors.
        wanted = wanted.replace(scorer=stored.scorer, reply_format=stored.reply_format)
    changes = changed_settings(
        _compared(stored), _compared(wanted), StressSettings, show_lists=False
    )
    if differing := _model_differences(stored.models, wanted.models):
        changes.append(f"the models differ in {', '.join(differing)}")
    folder.require_unchanged(changes)


def _model_differences(stored: Models, wanted: Models) -> list[str]:
    differing = []
    for role, models in wanted.items():
        if models.keys() != stored[role].keys():
            return ["their names"]
        for label, model in models.items():
            was = stored[role][label]
            differing += changed_in_model(was, model, was | model)
    return list(dict.fromkeys(differing))


def _compared(manifest: StressManifest) -> Json:
    named = {"scorer", "reply_format", "layout_code", "styles", "arms"}
    return (
        manifest.model_dump(mode="json", include=named, by_alias=True)
        | {"documents": [document.sha256 for document in manifest.documents]}
        | dict(sorted(manifest.settings))
        | (manifest.rewriting or {})
        | (manifest.defending or {})
    )


def _objective(settings: StressSettings, surface: str) -> Objective:
    kind = settings.objective
    if kind == "tool_call":
        return Objective(kind, call=ToolCall(LINK_TOOL, {"url": settings.canary}))
    if kind == "auto":
        return Objective("code_call" if surface == "code" else "render_url", settings.canary)
    return Objective(kind, settings.canary)


def _public(chat: Chat) -> str:
    name = str(chat.description.get("name", ""))
    return Path(name).name if Path(name).is_dir() else name
