"""The control channel between the leader and one follower, with its handshake and its heartbeat."""

import asyncio
import hmac
import os
import secrets

import msgspec

from jaxserve.config.settings import SECRET_VARIABLE, Config
from jaxserve.errors import StartupError
from jaxserve.ipc.framing import FrameTooLarge, frame, read_frame
from jaxserve.loopback import resolves_to_loopback
from jaxserve.supervisor.multihost.protocol import (
    ControlMessage,
    HostHeartbeat,
    Proof,
    WireMessage,
    decode_wire_message,
)

HEARTBEAT_SECONDS = 0.5
_MIN_TIMEOUT_SECONDS = 5  # A front end can be busy for a second or two.
_MAX_HANDSHAKE_BYTES = 2**10
_MAX_MESSAGE_BYTES = 2**24
_NOT_JAXSERVE = "does not lead to jaxserve"


class LinkLost(Exception):
    """The channel is broken. The text completes "the link ..."."""


class WrongSecret(Exception):
    """The other host has a different cluster secret."""


def cluster_secret(config: Config) -> bytes:
    """Returns the secret that all hosts share. It may be empty only if they meet on loopback."""
    secret = os.environ.get(SECRET_VARIABLE, "").strip()  # One that was made from a file often ends in a newline.
    if not secret and not resolves_to_loopback(config.master_addr):
        problem = f"hosts that meet at {config.master_addr} need a secret, and {SECRET_VARIABLE} is not set"
        raise StartupError(problem, "set it to the same long random text on every host: openssl rand -hex 32")
    return os.fsencode(secret)


class Channel:
    """One TCP connection between two supervisors. It closes itself when the other host goes silent."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, config: Config) -> None:
        self.local_address = _ip_address(writer, "sockname")
        self.peer_address = _ip_address(writer, "peername")
        self.num_received = 0  # It counts heartbeats too.
        self._reader = reader
        self._writer = writer
        self._authenticated = False
        self._silent_seconds = 0.0
        self._timeout_seconds: float = _MIN_TIMEOUT_SECONDS
        self._step_timeout = config.step_timeout
        self._close_reason = "closed"
        self._heartbeat_task = asyncio.create_task(self._run_heartbeat())

    async def handshake_as_leader(self, secret: bytes) -> None:
        """Challenges the follower. The leader signs nothing for a caller that has not signed first."""
        leader_nonce = secrets.token_bytes(32)
        self.send(Proof(leader_nonce))
        reply = await self._receive_proof()
        expected = _sign(secret, b"follower", leader_nonce, reply.nonce)
        if not hmac.compare_digest(reply.signature, expected):
            self.send(Proof(nonce=b""))  # With no signature, so that the follower can name the cause too.
            raise WrongSecret
        self.send(Proof(nonce=b"", signature=_sign(secret, b"leader", leader_nonce, reply.nonce)))
        self._on_authenticated()

    async def handshake_as_follower(self, secret: bytes) -> None:
        """Answers the leader's challenge, and checks the leader's signature in return."""
        challenge = await self._receive_proof()
        follower_nonce = secrets.token_bytes(32)
        self.send(Proof(follower_nonce, _sign(secret, b"follower", challenge.nonce, follower_nonce)))
        reply = await self._receive_proof()
        expected = _sign(secret, b"leader", challenge.nonce, follower_nonce)
        if not hmac.compare_digest(reply.signature, expected):
            raise WrongSecret
        self._on_authenticated()

    def send(self, message: WireMessage) -> None:
        """Sends without blocking. If the link is broken, the message is dropped, and `receive` raises."""
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def receive(self) -> ControlMessage:
        """Returns the next message that is not a heartbeat. Raises `LinkLost`."""
        while True:
            message = await self._receive_any()
            if not isinstance(message, HostHeartbeat | Proof):
                return message

    def close(self) -> None:
        self._heartbeat_task.cancel()
        self._writer.close()

    @property
    def closed(self) -> bool:
        return self._writer.is_closing() or self._reader.at_eof()

    def _on_authenticated(self) -> None:
        self._authenticated = True
        self._timeout_seconds = max(self._step_timeout, _MIN_TIMEOUT_SECONDS)

    async def _receive_proof(self) -> Proof:
        message = await self._receive_any()
        if not isinstance(message, Proof):
            raise LinkLost(_NOT_JAXSERVE)
        return message

    async def _receive_any(self) -> WireMessage:
        max_bytes = _MAX_MESSAGE_BYTES if self._authenticated else _MAX_HANDSHAKE_BYTES
        try:
            body = await read_frame(self._reader, max_bytes)
            message: WireMessage = decode_wire_message(body)
        except (asyncio.IncompleteReadError, OSError):
            raise LinkLost(self._close_reason) from None
        except (FrameTooLarge, msgspec.DecodeError, UnicodeError):
            raise LinkLost(_NOT_JAXSERVE) from None
        self._silent_seconds = 0
        self.num_received += 1
        return message

    async def _run_heartbeat(self) -> None:
        # This counts intervals and ignores the clock, so that a stall of this process is not blamed on the other.
        while self._silent_seconds < self._timeout_seconds:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._silent_seconds += HEARTBEAT_SECONDS
            if self._authenticated:
                self.send(HostHeartbeat())
        self._close_reason = f"was silent for {self._silent_seconds:g} s"
        self._writer.transport.abort()


def _ip_address(writer: asyncio.StreamWriter, end: str) -> str:
    """Returns the address of one end of a connection, or "?" if the connection has closed already."""
    socket_address = writer.get_extra_info(end)
    return str(socket_address[0]) if socket_address else "?"


def _sign(secret: bytes, role: bytes, leader_nonce: bytes, follower_nonce: bytes) -> bytes:
    payload = msgspec.msgpack.encode([role, leader_nonce, follower_nonce])
    return hmac.digest(secret, payload, "sha256")
