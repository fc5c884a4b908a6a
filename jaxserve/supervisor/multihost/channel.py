"""The control link between rank 0's supervisor and another host's: its messages, its handshake and its heartbeat.

Hosts of different versions must get as far as naming their difference, so the messages up to `Dismiss` never change.
"""

import asyncio
import hmac
import ipaddress
import os
import secrets
import socket

import msgspec

from jaxserve.config.settings import SECRET_VARIABLE, Config
from jaxserve.errors import StartupError
from jaxserve.ipc.framing import FrameTooLarge, frame, read_frame
from jaxserve.ipc.messages import Start, StartupFailure
from jaxserve.supervisor.crash.report import EngineCrash

BEAT_SECONDS = 0.5
_LEAST_SILENCE = 5  # A front end can be busy for a second or two.
_HANDSHAKE_BYTES, _MESSAGE_BYTES = 2**10, 2**24

Facts = dict[str, str]  # By names that a user understands. Those of all hosts must be equal.


class _Proof(msgspec.Struct, tag=True):
    nonce: bytes
    signature: bytes = b""


class _Beat(msgspec.Struct, tag=True):
    pass


class Hello(msgspec.Struct, tag=True):
    rank: int
    instance: str  # Tells a host that calls again from a second one with its rank.
    facts: Facts


class Dismiss(msgspec.Struct, tag=True):
    """Ends the follower: with an error, or if there is no problem, with none."""

    problem: str = ""
    fix: str = ""


class Loaded(msgspec.Struct, tag=True):
    """The follower has its checkpoint."""

    facts: Facts


class Launch(msgspec.Struct, tag=True):
    generation: int
    start: Start


class Halt(msgspec.Struct, tag=True):
    """Some engine is lost, and the others are of no use without it."""


class Failed(msgspec.Struct, tag=True):
    generation: int
    outcome: EngineCrash | StartupFailure


class Leaving(msgspec.Struct, tag=True):
    """The follower has had SIGTERM, and goes on until it is dismissed."""


Message = Hello | Dismiss | StartupFailure | Loaded | Launch | Halt | Failed | Leaving
_decode = msgspec.msgpack.Decoder(Message | _Proof | _Beat).decode


class LinkLost(Exception):
    """Its text completes "the link ..."."""


class WrongSecret(Exception):
    pass


def cluster_secret(config: Config) -> bytes:
    """Raises unless there is one, or the hosts meet on loopback."""
    secret = os.environ.get(SECRET_VARIABLE, "").strip()  # One that was made from a file often ends in a newline.
    if not secret and not is_loopback(config.master_addr):
        problem = f"hosts that meet at {config.master_addr} need a secret, and {SECRET_VARIABLE} is not set"
        raise StartupError(problem, "set it to the same long random text on every host: openssl rand -hex 32")
    return os.fsencode(secret)


def is_loopback(host: str) -> bool:
    try:
        return all(ipaddress.ip_address(found[4][0]).is_loopback for found in socket.getaddrinfo(host, None))
    except (OSError, UnicodeError):
        return False


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, config: Config) -> None:
        self._reader, self._writer = reader, writer
        self.own, self.peer = (str((writer.get_extra_info(end) or ["?"])[0]) for end in ("sockname", "peername"))
        self.heard = 0  # Messages, beats too.
        self._trusted, self._silence, self._lost = False, 0.0, "closed"
        self._beating = asyncio.create_task(self._beat(max(config.step_timeout, _LEAST_SILENCE)))

    async def challenge(self, secret: bytes) -> None:
        """Rank 0's side. It signs nothing for a caller that has not signed first."""
        self.send(ours := _Proof(secrets.token_bytes(32)))
        theirs = await self._proof()
        if not hmac.compare_digest(theirs.signature, _sign(secret, b"follower", ours, theirs)):
            self.send(_Proof(b""))
            raise WrongSecret
        self.send(_Proof(b"", _sign(secret, b"leader", ours, theirs)))
        self._trusted = True

    async def answer(self, secret: bytes) -> None:
        theirs, ours = await self._proof(), _Proof(secrets.token_bytes(32))
        self.send(_Proof(ours.nonce, _sign(secret, b"follower", theirs, ours)))
        if not hmac.compare_digest((await self._proof()).signature, _sign(secret, b"leader", theirs, ours)):
            raise WrongSecret
        self._trusted = True

    def send(self, message: Message | _Proof | _Beat) -> None:
        """Never blocks. Whoever receives hears of a broken link."""
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def receive(self) -> Message:
        while isinstance(message := await self._next(), _Beat | _Proof):
            pass
        return message

    def close(self) -> None:
        self._beating.cancel()
        self._writer.close()

    @property
    def closed(self) -> bool:
        return self._writer.is_closing() or self._reader.at_eof()

    async def _proof(self) -> _Proof:
        if not isinstance(message := await self._next(), _Proof):
            raise LinkLost("does not lead to jaxserve")
        return message

    async def _next(self) -> Message | _Proof | _Beat:
        try:
            max_bytes = _MESSAGE_BYTES if self._trusted else _HANDSHAKE_BYTES
            message: Message | _Proof | _Beat = _decode(await read_frame(self._reader, max_bytes))
        except (asyncio.IncompleteReadError, OSError):
            raise LinkLost(self._lost) from None
        except (FrameTooLarge, msgspec.DecodeError, UnicodeError):
            raise LinkLost("does not lead to jaxserve") from None
        self._silence, self.heard = 0, self.heard + 1
        return message

    async def _beat(self, patience: float) -> None:
        # Beats are counted, not the clock, so that a stall of this process is not blamed on the other.
        while self._silence < (patience if self._trusted else _LEAST_SILENCE):
            await asyncio.sleep(BEAT_SECONDS)
            self._silence += BEAT_SECONDS
            if self._trusted:
                self.send(_Beat())
        self._lost = f"was silent for {self._silence:g} s"
        self._writer.transport.abort()


def _sign(secret: bytes, role: bytes, leaders: _Proof, followers: _Proof) -> bytes:
    return hmac.digest(secret, msgspec.msgpack.encode([role, leaders.nonce, followers.nonce]), "sha256")
