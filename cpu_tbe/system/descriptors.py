"""Telling a lack of file descriptors from the faults that it looks like: a missing folder, a damaged file."""

import contextlib
import errno
import os
from collections.abc import Iterator

from cpu_tbe.errors import StorageError


class OutOfDescriptors(StorageError):
    code = "out_of_descriptors"

    @classmethod
    def of(cls, holder: str) -> "OutOfDescriptors":
        return cls(f"{holder} is out of file descriptors; try again, or raise its limit on open files (ulimit -n)")


def raise_if_out_of_descriptors(error: BaseException | None) -> None:
    """If that is what `error` is, or what led to it."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            holder = f"process {os.getpid()}" if error.errno == errno.EMFILE else "the system"
            raise OutOfDescriptors.of(holder) from None
        error = error.__cause__ or error.__context__


@contextlib.contextmanager
def naming_lack_of_descriptors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise_if_out_of_descriptors(error)
        raise
