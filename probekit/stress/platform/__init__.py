"""What an MCP server passes on to an agent, measured with real tool calls and no model."""
