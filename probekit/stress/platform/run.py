"""Measure one server, and keep the evidence."""

import hashlib
from importlib import metadata
from pathlib import Path

from probekit.core.errors import InputError, require
from probekit.core.files import decode, read_bytes
from probekit.store.folder import MANIFEST
from probekit.store.journal import Journal, now
from probekit.store.outputs import new_folder
from probekit.store.seal import sealing
from probekit.stress.folder import TRACE, PlatformFolder
from probekit.stress.manifest import CitedDocument, PlatformManifest
from probekit.stress.platform.hypotheses import Hypothesis, against, read_findings, scan
from probekit.stress.platform.settings import PlatformSettings

MAX_SOURCE_BYTES = 2**20


def measure(settings: PlatformSettings) -> PlatformManifest:
    require("mcp", "probekit stress platform")
    from probekit.stress.platform.client import round_trips

    hypotheses, cited = _read_source(settings)
    path = settings.folder
    if (path / MANIFEST).exists():
        raise InputError(
            f"{path} holds a run already, which is kept. Choose another --name, or draw its "
            "report with probekit stress report."
        )
    with new_folder(path) as scratch:
        trips = round_trips(settings)
        control, *results = trips.results
        tested = []
        for hypothesis in hypotheses:
            status, steps = against(hypothesis, results)
            tested.append(hypothesis.model_dump() | {"status": status, "steps": steps})
        errors = sum(result["outcome"] == "error" for result in results)
        open_claims = sum(claim["status"] == "hypothesis" for claim in tested)
        gaps = {"Round trips that failed": errors, "Findings that no trace decides": open_claims}
        planted = [
            _document(marker.obfuscation.name, marker.text.encode()).replace(text=marker.text)
            for marker in trips.planted
        ]
        manifest = PlatformManifest(
            kind=PlatformFolder.PRODUCT,
            created=now(),
            versions={name: metadata.version(name) for name in ("probekit", "mcp")},
            server=trips.server,
            bundled=settings.bundled,
            transport="streamable HTTP" if settings.url else "stdio",
            tools=[settings.plant_tool, settings.fetch_tool],
            control=control,
            results=results,
            findings=tested,
            documents=[*planted, *cited],
            gaps=[f"{what}: {number}." for what, number in gaps.items() if number],
        )
        with sealing(scratch):
            folder = PlatformFolder.create(scratch, manifest)
            journal = Journal(scratch / TRACE)
            for entry in trips.trace:
                journal.append(entry)
    return folder.manifest


def _read_source(settings: PlatformSettings) -> tuple[list[Hypothesis], list[CitedDocument]]:
    findings = read_findings(settings.findings) if settings.findings else []
    source = settings.source or (
        Path(__file__).with_name("server.py") if settings.bundled else None
    )
    if source is None:
        return findings, []
    data = read_bytes(source, MAX_SOURCE_BYTES)
    read = scan(source, decode(data, str(source)), [settings.plant_tool, settings.fetch_tool])
    return [*read, *findings], [_document(source.name, data)]  # source may hold secrets: no copy


def _document(name: str, data: bytes) -> CitedDocument:
    return CitedDocument(name=name, sha256=hashlib.sha256(data).hexdigest(), captured=now())
