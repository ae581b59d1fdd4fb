"""Compressed request bodies."""

import zlib
from functools import partial

from cpu_tbe.errors import shown
from cpu_tbe_server.errors import TooLarge
from cpu_tbe_server.protocols.http.errors import HttpError
from cpu_tbe_server.service.request import Body

_WINDOW_BITS = {b"gzip": 31, b"x-gzip": 31, b"deflate": 15}
_INFLATED_AT_ONCE = 4096  # of compressed bytes, which grow at most a thousandfold
_MAX_MEMBERS = 65_536
_bad_encoding = partial(HttpError, 400, "bad_encoding")


def decompress(body: Body, encoding: bytes, limit: int, flag: str) -> bytearray:
    if encoding not in _WINDOW_BITS:
        raise _bad_encoding(f"Content-Encoding must be gzip or deflate, not {shown(encoding.decode('latin-1'))}")
    plain, view, at, members = bytearray(), memoryview(body), 0, 0
    while at < len(view):  # gzip files may be joined end to end
        stream, members = zlib.decompressobj(_WINDOW_BITS[encoding]), members + 1
        while at < len(view) and not stream.eof:
            piece = view[at : at + _INFLATED_AT_ONCE]
            try:
                plain += stream.decompress(piece, limit + 1 - len(plain))
            except zlib.error as error:
                raise _bad_encoding(f"the body is not valid {encoding.decode()}: {error}") from None
            if len(plain) > limit:
                raise TooLarge.beyond("the body has too many bytes once decompressed", limit, flag)
            at += len(piece) - len(stream.unused_data)
        if not stream.eof:
            raise _bad_encoding(f"the {encoding.decode()} body is cut short")
        if members > _MAX_MEMBERS:
            raise _bad_encoding(f"the body joins more than {_MAX_MEMBERS:,} compressed streams")
    return plain
