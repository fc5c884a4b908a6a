"""The gRPC API, `jaxserve.v1`."""
