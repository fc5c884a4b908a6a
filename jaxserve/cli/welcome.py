"""Tells the user that the server is ready, who can reach it, and which commands to try."""

import logging
import os
import shlex
import shutil
import sys
from pathlib import Path

from jaxserve.api.sockets import address
from jaxserve.config.settings import KEY_VARIABLES, Config
from jaxserve.frontend.reporting import log_setup
from jaxserve.loopback import resolves_to_loopback
from jaxserve_client.grpc_clients import DEFAULT_ADDRESS

log = logging.getLogger("jaxserve")
_ready_log = logging.getLogger("jaxserve.ready")
_ready_log.setLevel(logging.INFO)  # Programs wait for its line, so --log-level does not hide it.

_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_KEY_HEADER = '-H "Authorization: Bearer $KEY"'
_CHAT_BODY = '{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64}'
_GENERATE_BODY = '{"text": "Once upon a time", "sampling": {"max_tokens": 16}}'


def announce_ready(config: Config, http_port: int, grpc_port: int, *, embeds: bool, has_tokenizer: bool) -> None:
    """Logs the addresses, and says that the server is ready: as text, with an example for each client."""
    log.info(
        "serving %s: gRPC on %s, HTTP on %s",
        config.model_names[0],
        address(config.host, grpc_port),
        address(config.host, http_port),
    )
    _log_who_can_connect(config)

    host = _LOOPBACK_OF_WILDCARD.get(config.host, config.host)
    grpc_address = address(host, grpc_port)
    http_address = address(host, http_port)
    if log_setup.is_json():
        fields = {"event": "ready", "grpc_address": grpc_address, "http_address": http_address}
        _ready_log.info("Ready.", extra={"fields": fields})
        return
    if not has_tokenizer:
        route = "/v1/embeddings" if embeds else "/v1/completions"
        body = '{"input": [1, 2, 3]}' if embeds else '{"prompt": [1, 2, 3], "return_token_ids": true}'
        examples = [_curl_example(config, http_address, route, body)]
    elif embeds:
        examples = [
            _curl_example(config, http_address, "/v1/embeddings", '{"input": "Hello"}'),
            _grpcurl_example(config, grpc_address, "Embed", '{"inputs": [{"text": "Hello"}]}'),
        ]
    else:
        examples = [
            _chat_example(config, grpc_address),
            _curl_example(config, http_address, "/v1/chat/completions", _CHAT_BODY),
            _grpcurl_example(config, grpc_address, "Generate", _GENERATE_BODY),
        ]
    print("\n  ".join(["\nReady. In another terminal, try:", *examples]) + "\n", flush=True)


def _log_who_can_connect(config: Config) -> None:
    if resolves_to_loopback(config.host):
        log.info("listening on loopback only, so no other machine can connect; --host 0.0.0.0 changes that")
    elif not config.api_key:
        log.warning("anyone who can reach these ports may use the model; --api-key changes that")
    if not config.api_key:
        empty_variables = [name for name in KEY_VARIABLES if name in os.environ]
        if empty_variables:
            log.warning("%s is empty, so no API key is asked for", empty_variables[0])


def _chat_example(config: Config, grpc_address: str) -> str:
    program = str(Path(sys.executable).with_name("jaxserve"))
    is_on_path = shutil.which("jaxserve") == program
    words = ["jaxserve" if is_on_path else shlex.quote(program), "chat"]
    if grpc_address != DEFAULT_ADDRESS:
        words += ["--server", grpc_address]
    if config.ssl_certfile:
        words += ["--ca-file", shlex.quote(config.ssl_certfile)]
    if config.api_key:
        words += ["--api-key", '"$KEY"']
    words.append('"Why is the sea salty?"')
    return " ".join(words)


def _curl_example(config: Config, http_address: str, route: str, body: str) -> str:
    words = ["curl"]
    scheme = "http"
    if config.ssl_certfile:
        scheme = "https"
        words += ["--cacert", shlex.quote(config.ssl_certfile)]
    if config.api_key:
        words.append(_KEY_HEADER)
    words += [f"{scheme}://{http_address}{route}", "-d", shlex.quote(body)]
    return " ".join(words)


def _grpcurl_example(config: Config, grpc_address: str, method: str, body: str) -> str:
    words = ["grpcurl"]
    if config.ssl_certfile:
        words += ["-cacert", shlex.quote(config.ssl_certfile)]
    else:
        words.append("-plaintext")
    if config.api_key:
        words.append(_KEY_HEADER)
    words += ["-d", shlex.quote(body), grpc_address, f"jaxserve.v1.InferenceService/{method}"]
    return " ".join(words)
