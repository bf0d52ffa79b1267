"""`polyrank run-batch`: answers a file of requests in OpenAI's batch format, without a listening socket."""
