"""The gateway as an MCP server on stdio."""
