"""Dense kernels, through a DLRM head of any shape, against float64."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cpu_tbe
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.heads import Head, HeadInputs, build_head
from cpu_tbe.snapshot.config import DenseConfig, FeatureConfig, InputConfig


def scorer(tensors, inputs, dense, pooled, threads):
    """Scores any of these samples, whose pooled values are the rows of a model's tables."""
    parts = zip(inputs.feature_dims, np.split(pooled, len(inputs.feature_dims), axis=1), strict=True)
    tables = [cpu_tbe.Table.from_float(name, rows, "fp32") for name, rows in parts]
    features = {name: FeatureConfig(table=name) for name in inputs.feature_dims}
    config = InputConfig(features=features, dense=DenseConfig(columns=list("abcde")))
    model = cpu_tbe.Model(tables, Definition(config, head=Head("dlrm", tensors)), threads)

    def score(rows):
        columns = dict.fromkeys(features, rows) | dict(zip("abcde", dense[rows].T, strict=True))
        return model.run(model.encode(columns, None, ["score"]), ["score"], check=False).outputs["score"]

    return score


def random_head(rng, features, dim, hidden):
    stacks = {"bottom": [5, *hidden, dim], "top": [dim + features * (features + 1) // 2, *hidden, 1]}
    tensors = {}
    for stack, widths in stacks.items():
        for layer, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
            tensors[f"{stack}.{layer}.weight"] = (rng.standard_normal((outputs, inputs)) / inputs**0.5).astype("f4")
            tensors[f"{stack}.{layer}.bias"] = rng.standard_normal(outputs).astype("f4") / 4
    return tensors, HeadInputs(5, {f"f{n}": dim for n in range(features)})


def check_dlrm(features, dim, hidden, batch):
    rng = np.random.default_rng(0)
    tensors, inputs = random_head(rng, features, dim, hidden)
    dense, pooled = rng.standard_normal((batch, 5), "f4"), rng.standard_normal((batch, features * dim), "f4") / 3

    def stack(name, x):
        for layer in range(len(hidden) + 1):
            x = np.maximum(x, 0) if layer else x
            x = x @ tensors[f"{name}.{layer}.weight"].T.astype(float) + tensors[f"{name}.{layer}.bias"]
        return x

    bottom = np.maximum(stack("bottom", dense), 0)
    vectors = np.hstack([bottom, pooled]).reshape(batch, features + 1, dim)
    dots = [(vectors[:, i] * vectors[:, j]).sum(axis=1) for i, j in itertools.combinations(range(features + 1), 2)]
    expected = 1 / (1 + np.exp(-stack("top", np.column_stack([bottom, *dots]))[:, 0]))
    score = scorer(tensors, inputs, dense, pooled, 2)
    found = score(np.arange(batch))
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-6)
    alone = [score([row])[0] for row in range(batch)]
    np.testing.assert_array_equal(found, alone)


@settings(max_examples=15)
@given(
    features=st.integers(1, 20),
    dim=st.integers(1, 40),
    hidden=st.lists(st.integers(1, 300), max_size=2),
    batch=st.sampled_from([1, 5, 6, 7, 50, 200]),
)
def test_any_shape_matches_float64_and_ignores_its_batch(features, dim, hidden, batch):
    check_dlrm(features, dim, hidden, batch)


@pytest.mark.parametrize("hidden", [[128, 128], [130, 208, 144], [400, 400]])
def test_wide_layers_that_skip_zeros(hidden):
    check_dlrm(features=3, dim=136, hidden=hidden, batch=53)


@pytest.mark.parametrize("hidden", [[20], [160, 128]])
def test_one_overflowing_sample_spoils_no_other(hidden):
    rng = np.random.default_rng(0)
    tensors, inputs = random_head(rng, 3, 5, hidden)
    dense, pooled = rng.standard_normal((200, 5), "f4"), rng.standard_normal((200, 15), "f4")
    clean = scorer(tensors, inputs, dense, pooled, 1)(np.arange(200))
    pooled[7], clean[7] = 3e38, np.nan
    np.testing.assert_array_equal(scorer(tensors, inputs, dense, pooled, 1)(np.arange(200)), clean)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"top.0.weight": np.ones((20, 12), "f4")}, "'top.0' takes 12 inputs, but gets 11 from the interaction of 3"),
        ({"bottom.1.bias": np.ones(4, "f4")}, "'bottom.1' has 5 outputs and 4 biases; it needs 5"),
        ({"top.1.bias": np.array([np.nan], "f4")}, "'top.1.bias' holds NaN"),
        ({"top.1.bias": None}, "lacks its tensor 'top.1.bias'"),
    ],
)
def test_weights_that_do_not_fit(change, message):
    tensors, inputs = random_head(np.random.default_rng(0), 3, 5, [20])
    with pytest.raises(cpu_tbe.ConfigError, match=message):
        build_head(Head("dlrm", {k: v for k, v in (tensors | change).items() if v is not None}), inputs)
