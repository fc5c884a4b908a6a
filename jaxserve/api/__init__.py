"""The gRPC and HTTP doors. They translate, and leave every decision to the front end."""
