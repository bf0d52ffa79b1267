"""The front end of requests for embeddings, labels and scores."""
