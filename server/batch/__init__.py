"""`thinkgate run-batch`: runs a file of requests in OpenAI's batch format through the app, with no port."""
