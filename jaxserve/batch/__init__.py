"""Runs a file of requests in OpenAI's batch format, for `jaxserve run-batch`."""
