"""Messages between a server's own processes, over a socket pair that nothing else can reach."""

import errno
import os
import pickle
import select
import socket
import struct
import threading
from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np

_HEADER = struct.Struct("<QQ")  # how many parts follow, after as many lengths; and how many descriptors
_DESCRIPTORS_AT_ONCE = 250  # Linux passes 253. Each group goes with one byte
_BUFFER_BYTES = 4 << 20  # asked for; the system may grant less

Sent = TypeVar("Sent")
Received = TypeVar("Received")


class DescriptorsLost(OSError):
    """The receiver had no room for the descriptors of `message`. The channel can still be used."""

    def __init__(self, message: object) -> None:
        super().__init__(errno.EMFILE, os.strerror(errno.EMFILE))
        self.message = message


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
            header = _HEADER.pack(len(parts), len(descriptors))
            self._socket.sendall(header + struct.pack(f"<{len(parts)}Q", *map(len, parts)) + parts[0])
            for part in parts[1:]:
                self._socket.sendall(part)
            for at in range(0, len(descriptors), _DESCRIPTORS_AT_ONCE):
                socket.send_fds(self._socket, [b"+"], descriptors[at : at + _DESCRIPTORS_AT_ONCE])

    def wait(self, seconds: float) -> bool:
        """Whether there is something to receive within that time."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(seconds * 1000))

    def closes_within(self, seconds: float) -> bool:
        """Whether the other end goes. Any thread may ask, as nothing is read."""
        poll = select.poll()
        poll.register(self._socket, select.POLLHUP)
        return bool(poll.poll(seconds * 1000))

    def receive(self) -> tuple[Received, list[int]]:
        count, sent = _HEADER.unpack(self._read(_HEADER.size))
        parts = [self._read(size) for size in struct.unpack(f"<{count}Q", self._read(8 * count))]
        message, descriptors = pickle.loads(parts[0], buffers=parts[1:]), []
        for _ in range(0, sent, _DESCRIPTORS_AT_ONCE):
            byte, group, _, _ = socket.recv_fds(self._socket, 1, _DESCRIPTORS_AT_ONCE)
            if not byte:
                raise EOFError
            descriptors += group
        if len(descriptors) < sent:
            for descriptor in descriptors:
                os.close(descriptor)
            raise DescriptorsLost(message)
        return message, descriptors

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
