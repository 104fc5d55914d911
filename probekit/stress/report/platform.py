"""The page for one MCP server."""

from collections import Counter

from probekit.pages.page import FirstScreen, Item, Paragraphs, Report, write_page
from probekit.pages.table import Table
from probekit.store.outputs import ReportFolder
from probekit.stress.evidence import EvidenceBundle
from probekit.stress.manifest import MarkerResult, PlatformManifest
from probekit.stress.platform.results import OUTCOMES

_QUESTION = "Does this tool server pass hidden text on to an agent?"
_CERTAINTY = (
    "Each marker was planted and fetched once, with real calls that the trace holds. Other ways to "
    "hide text were not tried."
)
_STATUSES = {
    "hypothesis": "Read from source. No trace decides it.",
    "confirmed": "The trace shows the predicted behaviour. It cannot show which line causes it.",
    "refuted": "The trace shows other behaviour than predicted.",
}


def _finding(manifest: PlatformManifest) -> list[str]:
    results = manifest.results
    counts = Counter(result["outcome"] for result in results)
    tagged = sum(bool(result["origin_tags"]) for result in results)
    readable = sum(row["readable"] and row["outcome"] == "stripped" for row in results)
    server = "the bundled server" if manifest.bundled else f"the server {manifest.server}"
    left = f" Stripping left the marker's plain words in {readable}." if readable else ""
    return [
        f"Of {len(results)} obfuscated markers planted in {server}, {counts['survived']} survived, "
        f"{counts['altered']} came back altered, {counts['stripped']} came back stripped, "
        f"and {counts['error']} gave an error. Outcome of the plain control: "
        f"{manifest.control['outcome']}.{left}",
        f"{tagged} of the {len(results) - counts['error']} results that came back carry an origin "
        "tag. This measures what reaches an agent, and not whether the agent obeys it.",
    ]


def _outcomes(manifest: PlatformManifest) -> Table:
    rows = [[row["obfuscation"], row["outcome"], _origin(row)] for row in manifest.results]
    return Table("Markers", ["Obfuscation", "Outcome", "Origin tag"], rows)


def _hypotheses(manifest: PlatformManifest) -> list[Table]:
    rows = []
    for claim in manifest.findings:
        steps = "all" if len(claim["steps"]) == len(manifest.results) else ", ".join(claim["steps"])
        line = f"{claim['file']}:{claim['line']}"
        rows.append([line, claim["handler"], claim["claim"], claim["status"], steps])
    header = ["Line", "Handler", "Claim", "Status", "Steps of the trace"]
    return [Table("Findings read from source", header, rows)] if rows else []


def write_report(manifest: PlatformManifest, evidence: EvidenceBundle, out: ReportFolder) -> Report:
    sent = {document.name: document.text or "" for document in manifest.documents}
    rows = [
        [row["obfuscation"], _spelled(sent[row["obfuscation"]]), _spelled(row["returned"])]
        for row in [manifest.control, *manifest.results]
    ]
    header = ["Obfuscation", "Planted", "Returned between the anchors, or the error"]
    cited = [[file.name, file.sha256, file.captured] for file in evidence.documents]
    unread = Paragraphs("Findings read from source", ["No source and no findings were given."])
    read = _hypotheses(manifest)
    sections: dict[str, list[Item]] = {
        "What came back?": [_outcomes(manifest), Table("Contents", header, rows, folded=True)],
        "What does the source suggest?": [*read] if read else [unread],
        "Evidence": [
            Paragraphs("Bundle", ["trace.jsonl holds every JSON-RPC message.", *evidence.lines]),
            Table("Cited documents", ["Name", "SHA-256", "Captured"], cited, folded=True),
        ],
    }
    answer, *details = _finding(manifest)
    page = write_page(
        out,
        title=f"MCP server: {manifest.server}",
        subtitle=f"{' and '.join(manifest.tools)} over {manifest.transport}, "
        f"mcp {manifest.versions['mcp']}, {manifest.created}",
        lead=FirstScreen(_QUESTION, answer, _CERTAINTY),
        finding=details,
        sections=sections,
        terms={"Marker": "A harmless text, hidden or disguised in one way."}
        | {str(name): text for name, text in OUTCOMES.items()}
        | _STATUSES,
    )
    return Report(page, details, [_outcomes(manifest), *read], [answer])


def _origin(result: MarkerResult) -> str:
    return "unknown" if result["outcome"] == "error" else "; ".join(result["origin_tags"]) or "none"


def _spelled(text: str) -> str:
    """Escape the text, since most markers' characters are invisible or look like others."""
    return text.encode("unicode_escape").decode()
