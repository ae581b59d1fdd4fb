"""Messages between a server's own processes, over a socket pair that nothing else can reach."""

import pickle
import socket
import struct
import threading
from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np

_HEADER = struct.Struct("<Q")  # how many parts follow, after as many lengths
_MAX_DESCRIPTORS = 250
_BUFFER_BYTES = 4 << 20  # asked for; the system may grant less

Sent = TypeVar("Sent")
Received = TypeVar("Received")


class Channel(Generic[Sent, Received]):
    """Any thread may send, and one receives. Both raise OSError or EOFError once the other end has gone."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        self._socket, self._sending = connection, threading.Lock()

    def send(self, message: Sent, descriptors: Sequence[int] = ()) -> None:
        buffers: list[pickle.PickleBuffer] = []  # arrays go straight from their memory to the socket
        parts = [memoryview(pickle.dumps(message, 5, buffer_callback=buffers.append))]
        parts += [buffer.raw() for buffer in buffers]
        with self._sending:
            socket.send_fds(self._socket, [_HEADER.pack(len(parts))], descriptors)
            self._socket.sendall(struct.pack(f"<{len(parts)}Q", *map(len, parts)) + parts[0])
            for part in parts[1:]:
                self._socket.sendall(part)

    def receive(self) -> tuple[Received, list[int]]:
        header, descriptors, _, _ = socket.recv_fds(self._socket, _HEADER.size, _MAX_DESCRIPTORS, socket.MSG_WAITALL)
        if len(header) < _HEADER.size:
            raise EOFError
        (count,) = _HEADER.unpack(header)
        parts = [self._read(size) for size in struct.unpack(f"<{count}Q", self._read(8 * count))]
        return pickle.loads(parts[0], buffers=parts[1:]), descriptors

    def _read(self, size: int) -> memoryview:
        part, done = np.empty(size, np.uint8).data, 0
        while done < size:
            if not (count := self._socket.recv_into(part[done:], 0, socket.MSG_WAITALL)):
                raise EOFError
            done += count
        return part

    def close(self) -> None:
        with self._sending:
            self._socket.close()
