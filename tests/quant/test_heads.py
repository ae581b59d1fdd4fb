"""The configurable heads against float64 NumPy. tests/parity checks them against PyTorch."""

import json
import math

import numpy as np
import pytest

from cpu_tbe import ConfigError, InvalidInput
from cpu_tbe.model.heads import Head, HeadInputs, build_head
from tests.quant.commands import (
    CONFIG,
    TABLES,
    converted,
    dlrm_rows,
    dlrm_scores,
    dlrm_state,
    inputs_of,
    normal,
    refused,
    saved,
    write_csv,
)

ROWS = inputs_of(dlrm_rows(60))
TOWERS = """
[head]
kind = "two_tower"
activation = "none"
query = { inputs = ["user"] }
item = { inputs = ["item"] }
"""
MLP = '[head]\nkind = "mlp"\nactivation = "none"\n'


def tables(dim=4):
    return {"users": normal(50, dim), "items": normal(400, dim)}


@pytest.mark.parametrize("dim", [1, 3, 16, 31, 100])
@pytest.mark.parametrize("normalize", [False, True])
def test_two_towers_of_any_width(tmp_path, dim, normalize):
    state = tables(dim)
    state["users"][ROWS["user"][0]] = 0
    config = CONFIG + TOWERS + f"scale = 0.5\nnormalize = {str(normalize).lower()}"
    model = converted(saved(tmp_path, state), "--format", "fp32", config=config)
    user, item = (state[f"{name}s"][ROWS[name]].astype(np.float64) for name in ("user", "item"))
    norms = np.linalg.norm(user, axis=1).clip(1e-12) * np.linalg.norm(item, axis=1) if normalize else 1
    np.testing.assert_allclose(whole := model.predict(ROWS), (user * item).sum(1) / norms / 2, atol=1e-5)
    np.testing.assert_array_equal(model.predict({name: column[7:9] for name, column in ROWS.items()}), whole[7:9])


def test_an_mlp_joins_its_inputs_in_the_given_order(tmp_path):
    state = tables() | {"fc.weight": normal(1, 10)}
    config = CONFIG + MLP + 'layers = ["fc"]\ninputs = ["item", "dense.y", "user", "dense.x"]'
    joined = np.column_stack([state["items"][ROWS["item"]], ROWS["y"], state["users"][ROWS["user"]], ROWS["x"]])
    scores = converted(saved(tmp_path, state), "--format", "fp32", config=config).predict(ROWS)
    np.testing.assert_allclose(scores, joined @ state["fc.weight"][0], atol=1e-5)


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (MLP + 'layers = "net"', "'net.1.weight' (float32 [6]) belongs to the head"),
        (MLP + 'layers = "nets"', "did you mean 'net'?"),
        (MLP + 'layers = ["net.2", "net.0"]', "'net.2.weight' takes 6 inputs, but gets 10 from head.inputs"),
        (MLP + 'layers = ["net.0"]', "'net.0.weight' has 6 outputs"),
        (MLP + 'layers = ["net.0"]\ninputs = ["usr"]', "head.inputs: unknown input 'usr'; did you mean 'user'?"),
        (TOWERS.replace('["user"]', '["user", "dense"]'), "head.query gives 6 values and head.item 4"),
        (TOWERS.replace("inputs", "input", 1), "head.query: unknown key 'input'; did you mean 'inputs'?"),
        (TOWERS + "scale = nan", "head.scale must be"),
    ],
)
def test_heads_that_do_not_fit(tmp_path, head, message):
    state = tables() | {"net.0.weight": normal(6, 10), "net.1.weight": normal(6), "net.2.weight": normal(1, 6)}
    assert message in refused(saved(tmp_path, state), config=CONFIG + head)


def normed_ranker(folder, hidden, eps, size=1):
    """Linear, BatchNorm, `hidden`, Linear. Gives the checkpoint, its scores, and the flags that verify them."""
    state = tables() | {"net.0.weight": normal(6, 10), "net.3.weight": normal(1, 6) * size}
    state |= {"net.1.running_mean": normal(6), "net.1.running_var": np.full(6, 1e-3, np.float32)}
    state["net.0.weight"] /= 100
    state["net.1.running_mean"] /= 100
    joined = np.column_stack([ROWS["x"], ROWS["y"], state["users"][ROWS["user"]], state["items"][ROWS["item"]]])
    normed = (joined @ state["net.0.weight"].T - state["net.1.running_mean"]) / np.sqrt(1e-3 + eps)
    scores = hidden(normed) @ state["net.3.weight"][0]
    rows, expected = write_csv(folder / "rows.csv", ROWS), write_csv(folder / "scores.csv", {"score": scores})
    return saved(folder, state), scores, ("--format", "fp32", "--verify", rows, "--expect", expected)


def relu(x):
    return np.maximum(x, 0)


NET = CONFIG + MLP + 'layers = "net"\n'
SAID = {"hidden_activation": '"relu"', "batch_norm_eps": "1e-3", "inputs": '["dense", "user", "item"]'}


def test_the_config_must_say_what_a_checkpoint_does_not_record(tmp_path):
    checkpoint, scores, _ = normed_ranker(tmp_path, relu, 1e-3)

    def config(**changes):
        return NET + "".join(f"{key} = {value}\n" for key, value in (SAID | changes).items() if value)

    np.testing.assert_allclose(
        converted(checkpoint, "--format", "fp32", config=config()).predict(ROWS), scores, atol=1e-5
    )
    for key in SAID:
        message = refused(checkpoint, config=config(**{key: None}))
        assert f"head.{key} is missing" in message and message.count("is missing") == 1
    assert refused(checkpoint, config=NET).count("is missing") == len(SAID)
    assert "BatchNorm 'net.1'" in refused(checkpoint, config=config(batch_norm_eps="{}"))
    assert "convert the whole model" in refused(checkpoint, config=config(hidden_activation='"mish"'))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


HIDDEN = {
    "tanh": np.tanh,
    "sigmoid": sigmoid,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "silu": lambda x: x * sigmoid(x),
    "leaky_relu": lambda x: np.where(x < 0, x / 100, x),
    "none": lambda x: x,
}


@pytest.mark.parametrize("name", HIDDEN)
def test_each_hidden_activation_after_a_batch_norm(tmp_path, name):
    checkpoint, scores, _ = normed_ranker(tmp_path, HIDDEN[name], 1e-3)
    config = NET + "".join(f"{key} = {value}\n" for key, value in (SAID | {"hidden_activation": f'"{name}"'}).items())
    model = converted(checkpoint, "--format", "fp32", config=config)
    np.testing.assert_allclose(model.predict(ROWS), scores, atol=1e-5)
    assert model.manifest.format_version == 3  # which a release that has only ReLU refuses


def test_a_tower_with_another_activation_before_a_norm_and_at_its_end(tmp_path):
    state = tables() | {"a.weight": normal(6, 4), "b.weight": normal(4, 6)}
    state |= {"bn.running_mean": normal(6), "bn.running_var": np.full(6, 4, np.float32)}
    head = TOWERS + 'hidden_activation = "tanh"\nbatch_norm_eps = 0\nnormalize = false\nscale = 1'
    checkpoint = saved(tmp_path, state)

    def config(tower):
        return CONFIG + head.replace('["user"]', f'["user"], {tower}')

    model = converted(checkpoint, "--format", "fp32", config=config('layers = ["a", "tanh", "bn", "b", "tanh"]'))
    hidden = np.tanh(state["users"][ROWS["user"]].astype(np.float64) @ state["a.weight"].T)
    query = np.tanh((hidden - state["bn.running_mean"]) / 2 @ state["b.weight"].T)
    np.testing.assert_allclose(model.predict(ROWS), (query * state["items"][ROWS["item"]]).sum(1), atol=1e-5)
    assert '"a", "tanh", "bn"' in refused(checkpoint, config=config('layers = ["a", "bn", "b"]'))
    assert 'has "relu"' in refused(checkpoint, config=config('layers = ["a", "relu", "bn", "b"]'))
    assert "adds a ReLU" in refused(checkpoint, config=config('layers = ["a", "tanh", "bn", "b"], relu_last = true'))


def test_a_dlrm_with_another_activation(tmp_path):
    state = dlrm_state()
    config = CONFIG + '[head]\nkind = "dlrm"\nhidden_activation = "silu"'
    model = converted(saved(tmp_path, state), "--format", "fp32", config=config)
    np.testing.assert_allclose(model.predict(ROWS), dlrm_scores(state, ROWS, HIDDEN["silu"]), atol=1e-5)


def test_two_towers_must_say_how_they_are_compared(tmp_path):
    checkpoint = saved(tmp_path, tables())
    assert "head.normalize is missing" in refused(checkpoint, config=CONFIG + TOWERS + "scale = 1")
    assert "head.scale is missing" in refused(checkpoint, config=CONFIG + TOWERS + "normalize = true")


def test_several_ids_are_pooled_only_as_the_config_says(tmp_path):
    checkpoint, rows = saved(tmp_path, state := tables()), {"x": [0], "y": [0], "user": [[1, 2]], "item": [3]}

    def config(settings, head=TOWERS + "normalize = false\nscale = 1"):
        return CONFIG.replace('"users"', f'"users"{settings}') + head

    with pytest.raises(InvalidInput, match=r"'user'.*it has 2 values.*`pooling`"):
        converted(checkpoint, config=config("")).predict(rows)
    model = converted(checkpoint, "--format", "fp32", config=config(', pooling = "mean"'))
    np.testing.assert_allclose(model.predict(rows), state["users"][1:3].mean(0) @ state["items"][3], atol=1e-5)
    assert "features.user.pooling is missing" in refused(checkpoint, config=config(', separator = "|"'))
    dlrm = saved(tmp_path, dlrm_state(), "dlrm.safetensors")
    assert "features.user.pooling is missing" in refused(dlrm, config=config(', separator = "|"', head=""))


def test_lists_are_refused_until_their_pooling_is_stated(tmp_path):
    plain, rows = saved(tmp_path, state := tables()), {"users": [[1, 2]], "items": [3]}
    unstated = converted(plain, "--format", "fp32")
    np.testing.assert_array_equal(unstated.lookup({"users": [1], "items": [[3]]})["users"], state["users"][1:2])
    with pytest.raises(InvalidInput, match=r"'users'.*it has 2 values.*--pooling"):
        unstated.lookup(rows)
    for pooling in ("sum", "mean"):
        found = converted(plain, "--format", "fp32", "--pooling", pooling).lookup(rows)["users"]
        np.testing.assert_allclose(found[0], getattr(state["users"][1:3], pooling)(0), atol=1e-6)


def dlrm_with_lists(folder, pooling, scale=1):
    """Each row's user is a list of two, and the flags that verify the scores of that pooling."""
    state, rows, users = dlrm_state(), dlrm_rows(40), f"{TABLES}.users.weight"
    state[users] = state[users] * np.float32(scale)
    pooled = getattr(np, pooling)([state[users], state[users][::-1]], axis=0)
    scores, lists = dlrm_scores(state | {users: pooled}, rows), [[int(n), int(49 - n)] for n in rows["user"]]
    columns = {"x": rows["x"].tolist(), "y": rows["y"].tolist(), "user": lists, "item": rows["item"].tolist()}
    lines = (json.dumps(dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True))
    (folder / "rows.jsonl").write_text("\n".join(lines))
    np.save(folder / "scores.npy", scores)
    flags = "--format", "fp32", "--verify", folder / "rows.jsonl", "--expect", folder / "scores.npy"
    return saved(folder, state), columns, scores, flags


def test_a_torchrec_dlrm_is_not_taken_to_sum(tmp_path):
    checkpoint, columns, scores, flags = dlrm_with_lists(tmp_path, "mean")
    with pytest.raises(InvalidInput, match=r"'user'.*it has 2 values"):
        converted(checkpoint, config=CONFIG).predict(columns)
    assert "A sum was tried for ['user']" in refused(checkpoint, *flags, config=CONFIG)
    model = converted(checkpoint, *flags, "--pooling", "mean", config=CONFIG)
    np.testing.assert_allclose(model.predict(columns), scores, atol=1e-5)


def test_verify_proves_a_sum_only_where_a_mean_would_fail(tmp_path):
    checkpoint, columns, scores, flags = dlrm_with_lists(tmp_path, "sum")
    model = converted(checkpoint, *flags, config=CONFIG)
    np.testing.assert_allclose(model.predict(columns), scores, atol=1e-5)
    with pytest.raises(InvalidInput, match=r"'item'.*it has 2 values"):
        model.predict(columns | {"item": columns["user"]})
    checkpoint, _, _, flags = dlrm_with_lists(tmp_path, "mean", scale=1e-4)
    assert "cannot tell its sum from its mean" in refused(checkpoint, *flags, config=CONFIG)


def test_verify_proves_the_usual_choices(tmp_path):
    checkpoint, scores, flags = normed_ranker(tmp_path, relu, 1e-5)
    np.testing.assert_allclose(converted(checkpoint, *flags, config=NET).predict(ROWS), scores, atol=1e-5)


@pytest.mark.parametrize(("hidden", "eps"), [(np.tanh, 1e-5), (relu, 1e-3)])
@pytest.mark.parametrize("size", [1, 1e-5])
def test_verify_proves_no_wrong_choice_even_if_the_scores_are_within_the_tolerance(tmp_path, hidden, eps, size):
    checkpoint, _, flags = normed_ranker(tmp_path, hidden, eps, size)
    message = refused(checkpoint, *flags, config=NET)
    assert "head.hidden_activation is missing" in message and "head.batch_norm_eps is missing" in message


def test_the_default_tolerance_passes_no_wrong_model_whose_scores_are_small(tmp_path):
    checkpoint, _, flags = normed_ranker(tmp_path, np.tanh, 1e-3, 1e-5)
    config = NET + "".join(f"{key} = {value}\n" for key, value in SAID.items())
    assert "of its spread" in refused(checkpoint, *flags, config=config)


def write_graph(path, name="user", shape=("batch", 4), outputs=1):
    """name @ weights, with the weights in a second file."""
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    make, weights = onnx.helper, normal(shape[1], outputs)
    declared = [make.make_tensor_value_info(*value) for value in ((name, 1, shape), ("out", 1, None))]
    nodes, constants = [make.make_node("MatMul", [name, "w"], ["out"])], [onnx.numpy_helper.from_array(weights, "w")]
    graph = make.make_graph(nodes, "head", declared[:1], declared[1:], constants)
    model = make.make_model(graph, ir_version=9, opset_imports=[make.make_opsetid("", 18)])
    onnx.save(model, path, save_as_external_data=True, location="head.data", size_threshold=0)
    return weights


ONNX = CONFIG + '[head]\nkind = "onnx"\nactivation = "sigmoid"\nfile = "head.onnx"'


def test_an_onnx_head_is_stored_whole(tmp_path):
    weights, state = write_graph(tmp_path / "head.onnx"), tables()
    model = converted(saved(tmp_path, state), "--format", "fp32", config=ONNX)
    (tmp_path / "head.data").unlink()
    model.save(tmp_path / "again")
    logits = state["users"][ROWS["user"]] @ weights[:, 0]
    again = type(model).load(tmp_path / "again")
    np.testing.assert_allclose(again.predict(ROWS), 1 / (1 + np.exp(-logits)), atol=1e-6)
    assert again.predict({name: [] for name in ROWS}).shape == (0,)
    assert "head.file: cannot read" in refused(tmp_path / "checkpoint.safetensors", config=ONNX)


def test_a_stored_graph_cannot_read_other_files(tmp_path, monkeypatch):
    write_graph(tmp_path / "head.onnx")
    monkeypatch.chdir(tmp_path)
    head = Head("onnx", {"graph": np.fromfile("head.onnx", np.uint8)}, {"activation": "none"})
    with pytest.raises(ConfigError, match="cannot load the model"):
        build_head(head, HeadInputs(0, {"user": 4}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "users"}, "unknown input 'users'; did you mean 'user'?"),
        ({"shape": (1, 4)}, "export axis 0 as dynamic"),
        ({"shape": ("batch", 5)}, "the model gives it 4 floats"),
        ({"outputs": 2}, "one value for each"),
    ],
)
def test_onnx_graphs_that_do_not_fit(tmp_path, options, message):
    write_graph(tmp_path / "head.onnx", **options)
    assert message in refused(saved(tmp_path, tables()), config=ONNX)
