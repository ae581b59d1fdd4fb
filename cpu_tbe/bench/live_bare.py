"""The least that a durable update can cost: upload, append, sync and scatter, with no check and no checksum."""

import os
import sys
from typing import Any

import numpy as np
import uvicorn

from cpu_tbe.kernels.scatter import scatter, scatter_jobs
from cpu_tbe.snapshot.tensor_file import read_header
from cpu_tbe.system.memory import allocate


def serve(port: int, log_path: str, table_rows: int, row_bytes: int) -> None:
    """For the benchmark's own deltas of table t0, which it trusts."""
    table = allocate(table_rows * row_bytes).reshape(table_rows, row_bytes)
    log = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    table.fill(0)

    async def app(_scope: Any, receive: Any, send: Any) -> None:
        pieces = [await receive()]
        while pieces[-1].get("more_body"):
            pieces.append(await receive())
        if pieces[-1]["type"] == "http.request" and (body := b"".join(piece["body"] for piece in pieces)):
            os.write(log, body)
            os.fdatasync(log)
            header = read_header(file := np.frombuffer(body, np.uint8))
            ids, rows = header.tensor(file, "t0/ids"), header.tensor(file, "t0/packed")
            scatter(scatter_jobs([(table, ids, rows)]))
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body"})

    uvicorn.run(app, port=port, lifespan="off", log_level="warning", access_log=False)


if __name__ == "__main__":
    serve(int(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
