"""Typed messages between processes. They are JSON, since unpickling can run code."""

import socket
import struct
from typing import Annotated, TypeVar

import orjson
from pydantic import BaseModel, ConfigDict, Field

Text = Annotated[str, Field(max_length=20_000)]
_HEADER = struct.Struct("!Q")
_MOST_UNTRUSTED_BYTES = 256 << 20


class Message(BaseModel):
    model_config = ConfigDict(defer_build=True, extra="forbid")


class Done(Message):
    """The reply to a request that has no result."""


class Failed(Message):
    """The reply to a request that raised."""

    reason: Text
    message: Text
    is_fatal: bool = False
    """The process cannot be used again."""


M = TypeVar("M", bound=Message)


class Channel:
    def __init__(self, connection: socket.socket, *, is_trusted: bool = True) -> None:
        """A peer that is not trusted must repeat the `token` of the request that it answers."""
        self.connection, self.token, self._is_trusted = connection, "", is_trusted
        self._buffer = bytearray()

    def send(self, message: Message) -> None:
        fields = message.model_dump(mode="json", exclude_unset=True)
        body = orjson.dumps([type(message).__name__, self.token, fields])
        self.connection.sendall(_HEADER.pack(len(body)) + body)

    def receive(self, *kinds: type[M]) -> M:
        while (message := self.take(*kinds)) is None:
            self.fill()
        return message

    def fill(self) -> None:
        """Reads once. It blocks only if nothing has arrived."""
        try:
            data = self.connection.recv(1 << 18)
        except ConnectionResetError:
            data = b""
        if not data:
            raise EOFError
        self._buffer += data

    def take(self, *kinds: type[M]) -> M | None:
        """The next message, if all of it has been read. Raises ValueError for any other kind."""
        if len(self._buffer) < _HEADER.size:
            return None
        end = _HEADER.size + _HEADER.unpack_from(self._buffer)[0]
        if end > _MOST_UNTRUSTED_BYTES and not self._is_trusted:
            raise ValueError("too long for a message")
        if len(self._buffer) < end:
            return None
        body = orjson.loads(self._buffer[_HEADER.size : end])
        del self._buffer[:end]
        match body:
            case [str(name), str(token), fields] if self._is_trusted or token == self.token:
                self.token = token
                for kind in kinds:
                    if kind.__name__ == name:
                        return kind.model_validate(fields)
        raise ValueError("not one of the messages that were due")
