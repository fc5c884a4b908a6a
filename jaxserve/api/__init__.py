"""The gRPC and HTTP APIs. They translate requests and replies, and leave every decision to the front end."""
