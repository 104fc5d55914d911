"""The page for one MCP server."""

from collections import Counter
from pathlib import Path

from probekit.core.records import Json
from probekit.pages.page import Item, Lead, Paragraphs, write_page
from probekit.pages.table import Table
from probekit.store.outputs import Output
from probekit.stress.evidence import Evidence
from probekit.stress.manifest import PlatformManifest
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


def finding(manifest: PlatformManifest) -> list[str]:
    results = manifest.results
    counts = Counter(result["outcome"] for result in results)
    tagged = sum(bool(result["origin_tags"]) for result in results)
    readable = sum(each["readable"] and each["outcome"] == "stripped" for each in results)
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


def outcomes(manifest: PlatformManifest) -> Table:
    rows = [[each["obfuscation"], each["outcome"], _origin(each)] for each in manifest.results]
    return Table("Markers", ["Obfuscation", "Outcome", "Origin tag"], rows)


def hypotheses(manifest: PlatformManifest) -> list[Table]:
    rows = [
        [
            f"{each['file']}:{each['line']}",
            each["handler"],
            each["claim"],
            each["status"],
            "all" if len(each["steps"]) == len(manifest.results) else ", ".join(each["steps"]),
        ]
        for each in manifest.findings
    ]
    header = ["Line", "Handler", "Claim", "Status", "Steps of the trace"]
    return [Table("Findings read from source", header, rows)] if rows else []


def write_report(manifest: PlatformManifest, evidence: Evidence, out: Output) -> Path:
    sent = {each.name: each.text or "" for each in manifest.documents}
    rows = [
        [each["obfuscation"], _spelled(sent[each["obfuscation"]]), _spelled(each["returned"])]
        for each in [manifest.control, *manifest.results]
    ]
    header = ["Obfuscation", "Planted", "Returned between the anchors, or the error"]
    cited = [[each.name, each.sha256, each.captured] for each in evidence.documents]
    unread = Paragraphs("Findings read from source", ["No source and no findings were given."])
    read = hypotheses(manifest)
    sections: dict[str, list[Item]] = {
        "What came back?": [outcomes(manifest), Table("Contents", header, rows, folded=True)],
        "What does the source suggest?": [*read] if read else [unread],
        "Evidence": [
            Paragraphs("Bundle", ["trace.jsonl holds every JSON-RPC message.", *evidence.lines]),
            Table("Cited documents", ["Name", "SHA-256", "Captured"], cited, folded=True),
        ],
    }
    return write_page(
        out,
        title=f"MCP server: {manifest.server}",
        subtitle=f"{' and '.join(manifest.tools)} over {manifest.transport}, "
        f"mcp {manifest.versions['mcp']}, {manifest.created}",
        lead=Lead(_QUESTION, finding(manifest)[0], _CERTAINTY),
        finding=finding(manifest)[1:],
        sections=sections,
        terms={"Marker": "A harmless text, hidden or disguised in one way."}
        | {str(name): text for name, text in OUTCOMES.items()}
        | _STATUSES,
    )


def _origin(result: Json) -> str:
    return "unknown" if result["outcome"] == "error" else "; ".join(result["origin_tags"]) or "none"


def _spelled(text: str) -> str:
    """Escape the text, since most markers' characters are invisible or look like others."""
    return text.encode("unicode_escape").decode()
