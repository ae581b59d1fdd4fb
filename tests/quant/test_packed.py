"""Rows that are already quantized: their codes are kept, and neither dim nor format is guessed."""

import numpy as np
import pytest

import cpu_tbe
from tests.quant.commands import CONFIG, TABLES, converted, dlrm_state, normal, refused, saved


def packed(weights, format):
    return cpu_tbe.Table.from_float("t", weights, format).packed()


def padded(rows):
    return np.pad(rows, ((0, 0), (0, -rows.shape[1] % 16)))


def quantized_dlrm(folder, format):
    state = dlrm_state()
    return saved(folder, {key: padded(packed(w, format)) if TABLES in key else w for key, w in state.items()})


@pytest.mark.parametrize("format", ["int8", "int4", "int2", "fp16"])
def test_the_head_gives_the_dim_and_the_flag_the_format(tmp_path, format):
    model = converted(quantized_dlrm(tmp_path, format), "--format", format, config=CONFIG)
    wanted = packed(dlrm_state()[f"{TABLES}.items.weight"], format)
    np.testing.assert_array_equal(model.tbe.tables["items"].packed(), wanted)


@pytest.mark.parametrize(
    ("real", "flags", "message"),
    [
        ("int8", [], "could be bf16 or fp16 or int8"),
        ("int8", ["--format", "int4"], "does not hold int4 rows of dim 16"),
        ("int8", ["--format", "fp16"], "looks like int8 with padding"),
        ("fp16", ["--format", "int8"], "has data where that has padding"),
        ("int2", ["--format", "int4"], "looks like int2 with padding"),
        ("int4", ["--format", "int2"], "has data where that has padding"),
    ],
)
def test_a_wrong_or_unknown_format_is_refused(tmp_path, real, flags, message):
    error = refused(quantized_dlrm(tmp_path, real), *flags, config=CONFIG)
    assert message in error and f"{TABLES}.users.weight" in error


def test_quantizing_again_to_another_format(tmp_path):
    config = CONFIG + '[tables."*"]\npacked = "int8"'
    model = converted(quantized_dlrm(tmp_path, "int8"), "--format", "int4", config=config)
    source = cpu_tbe.Table.from_float("t", dlrm_state()[f"{TABLES}.items.weight"]).to_float()
    np.testing.assert_array_equal(model.tbe.tables["items"].packed(), packed(source, "int4"))


def test_without_a_head_the_config_must_say(tmp_path):
    rows = packed(normal(9, 7), "int4")
    checkpoint, section = saved(tmp_path, {"t": padded(rows)}), '[tables.t]\nlayout = "torchrec"\n'
    assert "layout" in refused(checkpoint, "--format", "int4")
    assert "set dim" in refused(checkpoint, "--format", "int4", config=section)
    model = converted(checkpoint, config=section + 'dim = 7\npacked = "int4"')
    np.testing.assert_array_equal(model.tbe.tables["t"].packed(), rows)


def test_a_non_finite_scale_names_its_row(tmp_path):
    rows = packed(normal(9, 12), "int8")
    rows[5, :2] = np.array([np.inf], "<f2").view(np.uint8)
    error = refused(saved(tmp_path, {"t": rows}), config='[tables.t]\nlayout = "torchrec"\ndim = 12\npacked = "int8"')
    assert "tensor 't'" in error and "row 5 has a non-finite scale" in error


def test_a_pruned_state_is_not_imported_without_its_map(tmp_path):
    state = dlrm_state() | {"sparse_arch.tbes.0.index_remappings_array": np.array([1, -1, 0], np.int32)}
    assert "is a pruning map" in refused(saved(tmp_path, state), config=CONFIG)
