"""One script for each format version."""
