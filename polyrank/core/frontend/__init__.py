"""From a request to tokens and media items, and from tokens back to text. It runs outside the engine's thread."""
