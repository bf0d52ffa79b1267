"""What turns hidden states into embeddings, labels and scores."""
