"""One decoder, and what each family of checkpoints adds to it."""
