"""Media: from a URL to tokens and processor output."""
