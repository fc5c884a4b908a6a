"""The code that scripts/generate-protos writes for the gRPC package `jaxserve.v1`."""
