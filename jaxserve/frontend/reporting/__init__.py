"""Tells an operator what happened to each request, in the log and in traces."""
