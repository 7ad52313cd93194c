"""Messages between processes. They are JSON, since unpickling a worker's bytes would run them."""

import socket
import struct
from typing import Any

import orjson

Message = dict[str, Any]
_HEADER = struct.Struct("!Q")


class Channel:
    def __init__(self, connection: socket.socket, max_bytes: int = 1 << 32) -> None:
        self.connection = connection
        self._max_bytes = max_bytes
        self._buffer = bytearray()

    def send(self, message: Message) -> None:
        body = orjson.dumps(message)
        self.connection.sendall(_HEADER.pack(len(body)) + body)

    def receive(self) -> Message:
        while (message := self.take()) is None:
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

    def take(self) -> Message | None:
        """The next message, if all of it has been read. Raises ValueError for anything else."""
        if len(self._buffer) < _HEADER.size:
            return None
        end = _HEADER.size + _HEADER.unpack_from(self._buffer)[0]
        if end > self._max_bytes:
            raise ValueError("not a message")
        if len(self._buffer) < end:
            return None
        message = orjson.loads(self._buffer[_HEADER.size : end])
        del self._buffer[:end]
        if not isinstance(message, dict):
            raise ValueError("not a message")
        return message
