"""The form of an answer: grammars, tool calls and reasoning."""
