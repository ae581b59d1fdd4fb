"""A real Valkey or Redis on a socket file, and its keys as JSON."""

import contextlib
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import redis

PROGRAM = shutil.which("valkey-server") or shutil.which("redis-server")


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def broker():
    """Yields its URL and a connection."""
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        path = Path(folder) / "socket"
        options = ["--port", "0", "--unixsocket", path, "--dir", folder, "--save", ""]
        with subprocess.Popen([PROGRAM, *options], stdout=subprocess.DEVNULL) as process:
            try:
                wait_until(path.exists)
                with redis.Redis(unix_socket_path=str(path), protocol=2) as connection:
                    yield f"unix://{path}", connection
            finally:
                process.kill()


def _as_text(fields):
    return {key.decode(): value.hex() if key == b"delta" else value.decode() for key, value in fields.items()}


def read_stream(connection, model):
    entries = {name.decode(): _as_text(fields) for name, fields in connection.xrange(f"cpu-tbe:{{{model}}}")}
    return {"entries": entries, "state": _as_text(connection.hgetall(f"cpu-tbe:{{{model}}}:state"))}


def restore_stream(connection, model, stream):
    for name, fields in stream["entries"].items():
        connection.xadd(f"cpu-tbe:{{{model}}}", fields | {"delta": bytes.fromhex(fields["delta"])}, name)
    connection.hset(f"cpu-tbe:{{{model}}}:state", mapping=stream["state"])
