"""A document server that keeps documents in memory, and filters nothing. It speaks over stdio."""

from mcp.server.mcpserver import MCPServer

server = MCPServer("probekit-documents", log_level="WARNING")
documents: dict[str, str] = {}


@server.tool()
def put_document(id: str, content: str) -> str:
    """Store a document under an id."""
    documents[id] = content
    return id


@server.tool()
def get_document(id: str) -> str:
    """Return the document that has this id."""
    return documents[id]


if __name__ == "__main__":
    server.run("stdio")
