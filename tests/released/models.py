"""Tiny synthetic checkpoints, and configs that between them give every released key a value that matters."""

import itertools

import numpy as np
from safetensors.numpy import save_file

from tests.released.pins import command

ROWS, DIM, FEATURES = 12, 2, 8
GENRES = ["Action", "Comedy", "Drama", "Émigré", "Horror", "Musical", "Sci-Fi", "Thriller", "War", "Western", "Ω"]
SHOPS = [-1, 700, 90, 0, 2**63 - 1, -(2**63), 2**32, 2**33, 16, 32, 64]

_INPUTS = f"""
columns = ["label", "price", "clicks", "row", "weight", "number", "code", "user", "genres", "shop", "city", "age"]

[dense]
columns = ["price", "clicks"]
missing = 2
log_shift = 1
shift = [-0.5, 0]
scale = [0.5, 2]
optional = true

[features]
row = {{ table = "t", ids = "row", weights = "weight" }}
number = {{ table = "t", ids = "int", missing = -1 }}
hex = {{ table = "t", column = "code", ids = "hex", missing = 0 }}
user = {{ table = "t", ids = "hash", optional = true }}
genres = {{ table = "t", vocabulary = {GENRES}, separator = "|", pooling = "mean", unknown = "skip", first_row = 0 }}
shop = {{ table = "t", ids = "vocab", vocabulary = "shops.txt", pooling = "sum", unknown = 3, first_row = 0 }}
city = {{ table = "t", vocabulary = "cities.json", unknown = "error", first_row = 0 }}
age = {{ table = "t", ids = "bucket", boundaries = [18, 35] }}

[tables.t]
tensor = "sparse.embedding.weight"
format = "fp16"
"""
_RAW = {
    "price": [3.5, None, 0],  # `clicks` is left out
    "row": [[1, 5], [], [-1]],
    "weight": [[2, 0.5], [], [1]],
    "number": [-7, None, 2**40],
    "code": ["68fd1e64", "", "0xff"],
    "user": ["Zoë", 41, "bob"],
    "genres": ["Drama|Comedy", "Noir|Ω", ""],
    "shop": [90, 5, 2**63 - 1],
    "city": ["Oslo", "Lima", "Pune"],
    "age": [17, 35, 18],
}
_ORIGINAL_DLRM = """
dense = { columns = ["price"] }
features = { a = { table = "emb_l.0" }, b = { table = "emb_l.1" } }
tables."*" = { format = "fp32" }
"""
_PACKED = """
head = { kind = "none" }

[features]
torchrec = { table = "torchrec" }
prepack = { table = "prepack" }
searched = { table = "searched" }

[tables]
torchrec = { packed = "int8", dim = 12, layout = "torchrec", format = "fp32" }
prepack = { packed = "int4", dim = 4, layout = "prepack", format = "int4" }
"search*" = { format = "int2", method = "search" }
"""
_TWO_TOWERS = """
[head]
kind = "two_tower"
activation = "none"
query = { inputs = ["user", "dense.price"], layers = "query", relu_last = true }
item = { inputs = ["genres"] }
normalize = true
scale = 3
"""
_MLP = """
[head]
kind = "mlp"
activation = "sigmoid"
inputs = ["shop", "dense", "city"]
layers = ["fc.0", "fc.1"]
hidden_activation = "relu"
"""
_ONNX = """
[head]
kind = "onnx"
activation = "sigmoid"
file = "head.onnx"
output = "logit"
"""


def normal(*shape):
    """NumPy promises never to change the numbers of a RandomState."""
    return np.random.RandomState(shape).normal(0.1, 0.5, shape).astype(np.float32)


def _layers(names, *widths):
    tensors = {}
    for name, (inputs, outputs) in zip(names, itertools.pairwise(widths), strict=True):
        tensors |= {f"{name}.weight": normal(outputs, inputs), f"{name}.bias": np.abs(normal(outputs))}
    return tensors


def _torchrec(interaction):
    bottom = _layers(["dense_arch.model._mlp.0._linear"], 2, DIM)
    return bottom | _layers(["over_arch.model.0._mlp.0._linear", "over_arch.model.1"], interaction, 3, 1)


def _cases():
    """{name: (config, checkpoint, raw columns)}"""
    table, joined = {"sparse.embedding.weight": normal(ROWS, DIM)}, (1 + FEATURES) * DIM
    cross = {"V_kernels": normal(1, joined), "W_kernels": normal(joined, 1), "bias": normal(joined)}
    cross = {f"inter_arch.crossnet.{name}.0": tensor for name, tensor in cross.items()}
    # Both interactions give 9 values here, so only the config can tell which it is.
    original = _layers(["bot_l.0"], 1, 3) | _layers(["top_l.0"], 9, 1)
    original |= {"emb_l.0.weight": normal(4, 3), "emb_l.1.weight": normal(5, 3)}
    ids = {"price": [1, -2], "a": [0, 3], "b": [4, 1]}
    header, codes = np.float16([[0.25, -1], [0.5, 2]]).view(np.uint8), np.arange(1, 25, dtype=np.uint8).reshape(2, 12)
    packed = {"torchrec": np.hstack([header, codes]), "prepack": np.hstack([codes[:, :2], header])}
    query = {"query.0.weight": normal(DIM, DIM + 1), "query.0.bias": np.float32([1, -0.3])}  # so that ReLU acts
    return {
        "dlrm": (_INPUTS, table | _torchrec(DIM + FEATURES * (FEATURES + 1) // 2), _RAW),
        "dcn": (_INPUTS + '[head]\nkind = "dlrm"', table | _torchrec(joined) | cross, _RAW),
        "mlp": (_INPUTS + _MLP, table | _layers(["fc.0", "fc.1"], 2 * DIM + 2, 3, 1), _RAW),
        "two_tower": (_INPUTS + _TWO_TOWERS, table | query, _RAW),
        "onnx": (_INPUTS + _ONNX, table, _RAW),
        "dlrm_dot": (_ORIGINAL_DLRM + 'head = { kind = "dlrm", interaction = "dot" }', original, ids),
        "dlrm_cat": (_ORIGINAL_DLRM + 'head = { kind = "dlrm", interaction = "cat" }', original, ids),
        # A better search may find other ranges, so that table is not looked up.
        "packed": (_PACKED, packed | {"searched": normal(2, 4)}, {"torchrec": [1, 0], "prepack": [0, 1]}),
    }


CASES = _cases()


def _write_onnx(path):
    """It takes each kind of input, and has two outputs."""
    import onnx

    widths = {"dense": 2, "pooled": FEATURES * DIM, "genres": DIM}
    width, helper = sum(widths.values()), onnx.helper

    def declared(name, columns):
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", columns])

    graph = helper.make_graph(
        [
            helper.make_node("Concat", list(widths), ["joined"], axis=1),
            helper.make_node("Tanh", ["joined"], ["hidden"]),
            helper.make_node("MatMul", ["hidden", "weight"], ["logit"]),
        ],
        "head",
        list(itertools.starmap(declared, widths.items())),
        [declared("hidden", width), declared("logit", 1)],
        [onnx.numpy_helper.from_array(normal(width, 1), "weight")],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


def convert(name, folder):
    """Write a case's files into `folder`, and return the snapshot that `cpu-tbe convert` makes of them."""
    config, checkpoint, _ = CASES[name]
    (folder / "shops.txt").write_text("".join(f"{shop}\n" for shop in SHOPS))
    (folder / "cities.json").write_text('{"Lima": 1, "Oslo": 2, "Pune": 0}')
    (folder / f"{name}.toml").write_text(config, "utf-8")
    save_file(checkpoint, folder / f"{name}.safetensors")
    if name == "onnx":
        _write_onnx(folder / "head.onnx")
    command("convert", folder / f"{name}.safetensors", folder / name, "--config", folder / f"{name}.toml")
    return folder / name


def answers(name, model):
    """What a model of that case says of its raw columns."""
    raw = CASES[name][2]
    found = {"tables": {table.name: [table.format, table.method, table.dim] for table in model.tbe.tables.values()}}
    if name == "packed":
        return found | {"embeddings": model.lookup(raw)}
    found["scores"] = model.predict(raw)
    if "user" in raw:
        found["unknown_values"] = model.unknown_values
        found["scores without a user"] = model.predict({column: raw[column] for column in raw.keys() - {"user"}})
        found["rows"] = {"genres": model.rows_for("genres", GENRES), "shop": model.rows_for("shop", SHOPS)}
    return found
