"""The load generator behind `jaxserve bench`, which measures throughput and latency."""
