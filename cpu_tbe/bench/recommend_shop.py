"""The synthetic shop of `bench recommend`, and its service as assembled from FastAPI, Faiss and onnxruntime."""

import sys
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cpu_tbe.bench.lab import COMMAND, output_of
from cpu_tbe.bench.serve_load import HOST
from cpu_tbe.graph.onnx_runtime import import_onnxruntime
from cpu_tbe.system.arrays import Array

DIM, CANDIDATES, HISTORY, IDS, COLOURS = 64, 500, 50, 100_000, 100
_OF_USER, _OF_ITEM, _NUMBERS = ["user", "history"], ["product", "brand", "category"], ["price", "rating"]
_CONFIG = '[catalogue]\nfile = "{}.parquet"\nkey = "sku"\n[retrieve]\nmodel = "towers"\n[rank]\nmodel = "ranker"\n'


def items(count: int, rng: np.random.Generator) -> pa.Table:
    def texts(prefix: str, numbers: Array) -> pa.Array:
        return pc.binary_join_element_wise(prefix, pa.array(numbers).cast(pa.string()), "")

    tags = texts("tag", rng.integers(20, size=2 * count))
    columns = {"sku": rng.permutation(count), "product": rng.integers(IDS, size=count)}
    columns |= {"brand": rng.integers(1000, size=count), "category": rng.integers(50, size=count)}
    numbers = {name: rng.random(count, np.float32) for name in _NUMBERS} | {"in_stock": rng.random(count) < 0.9}
    others = {
        "colour": texts("colour", rng.integers(COLOURS, size=count)),
        "title": texts("The item numbered ", columns["sku"]),
    }
    return pa.table(columns | numbers | others | {"tags": pa.FixedSizeListArray.from_arrays(tags, 2)})


def write_catalogue(folder: Path, name: str, table: pa.Table) -> Path:
    pq.write_table(table, folder / f"{name}.parquet")
    (folder / f"{name}.toml").write_text(_CONFIG.format(name))
    return folder / f"{name}.toml"


def write_models(folder: Path, seed: int) -> None:
    """The ranker adds a user's part to each item's, so onnxruntime too computes that part once."""
    import torch
    from torch import nn

    from cpu_tbe.bench.zoo import Module, quietly

    class Shop(Module):
        def __init__(self, width: int, dim: int) -> None:
            super().__init__()
            rows = dict(zip([*_OF_USER, *_OF_ITEM], [IDS, IDS, IDS, 1000, 50], strict=True))
            self.tables = nn.ModuleDict({name: nn.Embedding(count, dim) for name, count in rows.items()})
            self.of_user, self.of_item = nn.Linear(2 * dim, width), nn.Linear(3 * dim + 1, width)
            self.top = nn.Sequential(nn.ReLU(), nn.Linear(width, 128), nn.ReLU(), nn.Linear(128, 1), nn.Flatten(0))

        def forward(self, user: Any, history: Any, *item: Any) -> Any:
            query = self.of_user(torch.cat([self.tables["user"](user), self.tables["history"](history).mean(1)], 1))
            rows = [self.tables[name](ids) for name, ids in zip(_OF_ITEM, item, strict=False)]
            vector = self.of_item(torch.cat([*rows, item[3][:, None]], 1))
            return (query, vector) if len(item) == 4 else self.top(query + vector * item[4][:, None])

    torch.manual_seed(seed)
    example = [torch.ones(3).long(), torch.ones(3, HISTORY).long(), *torch.ones(3, 3).long(), *torch.rand(2, 3)]
    for name, module, outputs in (("towers", Shop(DIM, 64), ["query", "item"]), ("ranker", Shop(256, 32), ["score"])):
        inputs = [*_OF_USER, *_OF_ITEM, *(["price"] * (name == "ranker")), "rating"]
        axes, file = {each: {0: "batch"} for each in (*inputs, *outputs)}, folder / f"{name}.onnx"
        options = {"input_names": inputs, "output_names": outputs, "dynamo": False}
        with quietly():
            torch.onnx.export(module.eval(), tuple(example[: len(inputs)]), file, dynamic_axes=axes, **options)
            axes |= {each: {0: "users"} for each in _OF_USER}
            torch.onnx.export(
                module, tuple(example[: len(inputs)]), folder / f"peer_{name}.onnx", dynamic_axes=axes, **options
            )
        output_of([*COMMAND, "convert", file, folder / name])


def serve_assembled(folder: Path, name: str, index_kind: str, port: int) -> None:
    """It takes only the filters that the benchmark sends, checks nothing, and cannot be updated."""
    import faiss
    import onnx.utils
    import uvicorn
    from fastapi import FastAPI, Request, Response

    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    faiss.omp_set_num_threads(1)
    for output, inputs in (("query", _OF_USER), ("item", [*_OF_ITEM, "rating"])):
        onnx.utils.extract_model(
            str(folder / "peer_towers.onnx"), str(folder / f"peer_{output}.onnx"), inputs, [output]
        )
    query, tower, ranker = (
        onnxruntime.InferenceSession(folder / f"peer_{part}.onnx", options) for part in ("query", "item", "ranker")
    )
    table = pq.read_table(folder / f"{name}.parquet", columns=["sku", "in_stock", *_OF_ITEM, *_NUMBERS])
    columns = {column: table[column].to_numpy() for column in table.column_names}
    row_of, index = np.argsort(columns["sku"]), faiss.index_factory(DIM, index_kind, faiss.METRIC_INNER_PRODUCT)
    for at in range(0, len(table), 1 << 17):
        (vectors,) = tower.run(None, {column: columns[column][at : at + (1 << 17)] for column in (*_OF_ITEM, "rating")})
        if not index.is_trained:
            index.train(vectors)
        index.add(vectors)

    async def recommend(request: Request) -> Response:
        asked = msgspec.json.decode(await request.body())
        passes = columns["in_stock"] & (columns["price"] < asked["filter"]["price"]["$lt"])
        passes[row_of[asked["exclude"]]] = False
        bits, user = np.packbits(passes, bitorder="little"), {n: np.array([asked["context"][n]]) for n in _OF_USER}
        only = faiss.SearchParameters()
        only.sel = selector = faiss.IDSelectorBitmap(len(bits), faiss.swig_ptr(bits))  # noqa: F841 - which keeps it alive
        rows = index.search(query.run(None, user)[0], CANDIDATES, params=only)[1][0]
        (scores,) = ranker.run(None, user | {column: columns[column][rows] for column in (*_OF_ITEM, *_NUMBERS)})
        best = np.argsort(-scores)[: asked["k"]]
        reply = {"ids": columns["sku"][rows[best]].tolist(), "scores": scores[best].tolist()}
        return Response(msgspec.json.encode(reply), media_type="application/json")

    app = FastAPI(telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False})
    app.add_route("/v1/recommenders/shop:recommend", recommend, ["POST"])
    uvicorn.run(app, host=HOST, port=port, access_log=False)


if __name__ == "__main__":
    serve_assembled(Path(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4]))
