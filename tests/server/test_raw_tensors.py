"""Where a tensor could be raw or transformed, the request says which. Both are held to NumPy's answer."""

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
import xxhash
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import cpu_tbe
from cpu_tbe.inputs.vocabulary import Vocabulary
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.heads import Head
from cpu_tbe.snapshot.config import DenseConfig, FeatureConfig, InputConfig
from tests.server import models
from tests.server.models import infer_request, refused
from tests.serving import serving

INFER, ROWS = "/v2/models/m/infer", np.arange(1, 11, dtype=np.float32)
FEATURES = {
    "user": FeatureConfig(table="t", ids="hash"),
    "item": FeatureConfig(table="t", column="sku", ids="int", weights="count"),
    "shop": FeatureConfig(table="t", ids="vocab"),
    "band": FeatureConfig(table="t", column="price", ids="bucket", boundaries=[10, 50]),
    "tags": FeatureConfig(table="t", missing=4),
}
PRICE, TIME = np.array([99.5, 3.0]), np.array([1.7e9 + 5, 1.7e9 + 1])
RAW = {
    "user": np.array(["ann", "Zoë"], object),
    "sku__values": np.array([2**64 - 1, 12, 3], np.uint64),
    "sku__offsets": np.array([0, 2, 3]),
    "count": np.array([1, 2, 0.5], np.float32),
    "shop": np.array([3, 7], np.int32),
    "tags__values": np.array([9]),
    "tags__offsets": np.array([0, 0, 1]),
    "price": PRICE,
    "time": TIME,
}
TRANSFORMED = {
    "user": np.array([xxhash.xxh64_intdigest(name.encode()) % 10 for name in RAW["user"]]),
    "item__values": np.array([5, 2, 3]),
    "item__offsets": RAW["sku__offsets"],
    "item__weights": RAW["count"],
    "shop": np.array([1, 0]),
    "band": np.array([2, 0]),
    "tags": np.array([4, 9]),
    "dense": np.column_stack([np.log(PRICE + 1), np.log(TIME - 1.7e9)]).astype(np.float32),
}
SCORES = (
    sum(ROWS[TRANSFORMED[name]] for name in ("user", "shop", "band", "tags"))
    + TRANSFORMED["dense"].sum(1)
    + [ROWS[5] + 2 * ROWS[2], 0.5 * ROWS[3]]
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The score of `m` is the sum of all its inputs."""
    folder, dense = tmp_path_factory.mktemp("raw"), DenseConfig(columns=["price", "time"], log_shift=[1, -1.7e9])
    layer = {"mlp.0.weight": np.ones((1, 7), "f4"), "mlp.0.bias": np.zeros(1, "f4")}
    head = Head("mlp", layer, {"activation": "none", "inputs": [*FEATURES, 0, 1]})
    definition = Definition(InputConfig(features=FEATURES, dense=dense), {"shop": Vocabulary.of(["7", "3"])}, head)
    cpu_tbe.Model([cpu_tbe.Table.from_float("t", ROWS[:, None], "fp32")], definition).save(folder / "m")
    models.imported().save(folder / "imported")
    with serving(folder / "m", folder / "imported", "--grpc-port", 0) as server:
        yield server
    assert "Traceback" not in server.log()


@pytest.fixture(params=["json", "binary", "grpc"])
def infer(server, request):
    triton = tritonclient.grpc if request.param == "grpc" else tritonclient.http
    options = {"binary_data": False} if request.param == "json" else {}

    def infer(arrays, inputs_are=None, output="score", model="m"):
        inputs = [
            triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x, **options)
            for name, x in arrays.items()
        ]
        said = {"inputs_are": inputs_are} if inputs_are else None
        return client.infer(model, inputs, outputs=[triton.InferRequestedOutput(output)], parameters=said).as_numpy(
            output
        )

    address = server.grpc_address if request.param == "grpc" else f"127.0.0.1:{server.port}"
    with triton.InferenceServerClient(address) as client:
        yield infer


def test_either_kind_gives_the_same_score(infer):
    by_feature = {name.replace("sku", "item").replace("count", "item__weights"): x for name, x in RAW.items()}
    by_feature |= {"band": by_feature.pop("price"), "dense": np.column_stack([PRICE, by_feature.pop("time")])}
    for arrays, kind in [(RAW, "raw"), (by_feature, "raw"), (TRANSFORMED, "transformed")] * 2:
        np.testing.assert_allclose(infer(arrays, kind), SCORES, rtol=1e-6)
    columns, want = models.imported_sample([3, 3])
    np.testing.assert_allclose(infer(columns, "raw", "priced", "imported"), want["priced"], atol=1e-5)


def test_a_tensor_that_could_be_either_is_refused_until_the_request_says(infer):
    for names, why in [
        (["dense"], "column 'price' has a `log_shift`"),
        (["user"], 'ids = "hash"'),
        (["item__values", "item__offsets", "item__weights"], 'ids = "int"'),
        (["shop"], 'ids = "vocab"'),
        (["band"], 'ids = "bucket"'),
    ]:
        with pytest.raises(InferenceServerException, match=f"{why}.*inputs_are"):
            infer({name: TRANSFORMED[name] for name in names})
    assert infer({"tags": TRANSFORMED["tags"]}, output="tags").tolist() == [[5], [10]]
    empty = {name: RAW[name] for name in ("tags__values", "tags__offsets")}
    with pytest.raises(InferenceServerException, match=r"sample 0 is empty.*inputs_are"):
        infer(empty, output="tags")
    assert [infer(empty, kind, "tags")[0, 0] for kind in ("raw", "transformed")] == [5, 0]


def test_all_features_raw_in_one_pair_of_tensors(infer):
    parts = {"values": [12, 13, 14, 3, 60, 9], "lengths": [1, 2, 1, 1, 1], "weights": [1.0, 2, 3, 1, 1, 1]}
    arrays = {f"id_list_features__{part}": np.array(values) for part, values in parts.items()}
    found = [infer(arrays, "raw", name)[0, 0] for name in FEATURES]
    assert found == [ROWS[xxhash.xxh64_intdigest(b"12") % 10], 2 * ROWS[3] + 3 * ROWS[4], ROWS[1], ROWS[2], ROWS[9]]


@pytest.mark.parametrize(
    ("changes", "code", "words"),
    [
        ({"shop": [3, 5]}, "bad_id", "column 'shop', row 1"),
        ({"shop": [3]}, "invalid_input", "'shop' has 1 samples"),
        ({"time": [1.0, 2.0]}, "bad_value", "column 'time', row 0"),
        ({"sku__offsets": [0, 4, 3]}, "bad_offsets", "divide 3 values"),
        ({"sku__offsets": [0.0, 2.0, 3.0]}, "bad_offsets", "integers"),
        ({"count": [1.0]}, "invalid_input", "3 ids but 1 weights"),
        ({"dense": [[1.0, 2e9], [1.0, 2e9]]}, "invalid_input", "'price', with different values"),
        ({"tags": [1, 2]}, "invalid_input", "both under its own name"),
        ({"colour": [1, 2]}, "unknown_name", "colour"),
    ],
)
def test_bad_raw_tensors_are_named(server, changes, code, words):
    body = infer_request(RAW | {"user": [1, 2]} | changes, parameters={"inputs_are": "raw"})
    assert words in refused(server.http.post(INFER, json=body), 400, code)


def first_row_shared(inputs, context):
    """The inputs with only their first sample in those of `context`, and the same with that sample repeated."""
    once, repeated = dict(inputs), dict(inputs)
    for name in context:
        if name in inputs:
            once[name], repeated[name] = inputs[name][:1], inputs[name][[0, 0]]
            continue
        count = inputs[f"{name}__offsets"][1]
        for part in {f"{name}__values", {"sku": "count"}.get(name, f"{name}__weights")} & inputs.keys():
            once[part], repeated[part] = inputs[part][:count], np.tile(inputs[part][:count], 2)
        once[f"{name}__offsets"], repeated[f"{name}__offsets"] = np.array([0, count]), np.arange(3) * count
    return once, repeated


def score_by(server, protocol, inputs, **parameters):
    address = server.grpc_address if protocol is tritonclient.grpc else f"127.0.0.1:{server.port}"
    tensors = [
        protocol.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for name, x in inputs.items()
    ]
    with protocol.InferenceServerClient(address) as client:
        return client.infer("m", tensors, parameters=parameters).as_numpy("score")


@pytest.mark.parametrize("protocol", [tritonclient.http, tritonclient.grpc])
@pytest.mark.parametrize(
    ("inputs_are", "context"),
    [("raw", "user,price"), ("raw", "sku,tags,time"), ("transformed", "user,item"), ("transformed", "dense,band")],
)
def test_inputs_in_the_context_are_sent_once(server, protocol, inputs_are, context):
    once, repeated = first_row_shared(RAW if inputs_are == "raw" else TRANSFORMED, context.split(","))
    scores = score_by(server, protocol, once, inputs_are=inputs_are, context=context)
    np.testing.assert_array_equal(scores, score_by(server, protocol, repeated, inputs_are=inputs_are))
    assert scores[0] == pytest.approx(SCORES[0]) and scores[1] != pytest.approx(SCORES[1])
    for inputs, named, words in [(once, "", "samples"), (repeated, context, "needs 1 sample"), (once, "x", "'x'")]:
        with pytest.raises(InferenceServerException, match=words):
            score_by(server, protocol, inputs, inputs_are=inputs_are, context=named)
