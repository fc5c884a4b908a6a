"""Holds the flags with which `chat` and `bench` connect to a running server, and the fixes for when they cannot."""

import argparse

from jaxserve.bench.failures import FailureKind
from jaxserve.config.given import key_from_environment

CONNECTION_FIXES = {
    FailureKind.GRPC_UNREACHABLE: (
        "start one with `jaxserve serve MODEL`, or give its gRPC port with --server; --tls only if it has TLS"
    ),
    FailureKind.NOT_GRPC: "--server with the gRPC port that jaxserve serve logs, by default 50051",
    FailureKind.BAD_CERTIFICATE: "--ca-file, with the server's certificate",
    FailureKind.BAD_API_KEY: "the server's key, in --api-key or JAXSERVE_API_KEY",
    FailureKind.NOT_READY: "wait until it is ready",
}


def add_connection_arguments(parser: argparse._ActionsContainer) -> None:
    """Adds --api-key, --tls and --ca-file to a parser, or to one of its groups."""
    parser.add_argument("--api-key", metavar="KEY", help="default: JAXSERVE_API_KEY or VLLM_API_KEY")
    parser.add_argument("--tls", action="store_true", help="use TLS for gRPC, trusting the usual authorities")
    parser.add_argument("--ca-file", metavar="FILE", help="use TLS, trusting this PEM certificate")


def resolve_api_key(arguments: argparse.Namespace) -> str | None:
    """Returns the key from --api-key, or else the first one in the environment."""
    if arguments.api_key is not None:
        return str(arguments.api_key).strip()
    keys = key_from_environment()
    return keys[0] if keys else None
