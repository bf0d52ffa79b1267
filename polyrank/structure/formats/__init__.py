"""The formats in which models write tool calls. Each has its grammar and its parser."""
