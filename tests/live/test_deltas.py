"""The delta format, and `diff`."""

import struct

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import cpu_tbe
from cpu_tbe.live.diffing import write_diff
from cpu_tbe.live.errors import WrongBase
from cpu_tbe.snapshot.delta import encode_delta, read_delta
from tests.live.models import DIM, ROWS, column, fill, opened, save, tower_bias, with_towers
from tests.quant.commands import run

IDS, VALUES = np.array([1], np.int32), np.full((1, DIM), 2.5, np.float16)


def test_files_from_the_safetensors_library_apply(root):
    bits = np.full((1, DIM), 0x4060, np.uint16)  # 3.5 in bfloat16
    file = safetensors.numpy.save({"a/ids": IDS, "a/rows": VALUES, "b/ids": IDS.astype(np.uint8), "b/rows": bits})
    (length,) = struct.unpack_from("<Q", file)
    file = struct.pack("<Q", length + 1) + file[8:].replace(b'"U16"', b'"BF16"')  # which also misaligns everything
    with opened(root) as live:
        assert live.update(file, producer="p", sequence=1).rows == 2
        assert (column(live, "a")[1], column(live, "b")[1]) == (2.5, 3.5)


@pytest.mark.parametrize(
    ("tensors", "metadata", "cause"),
    [
        ({"a/ids": IDS}, None, "either rows or packed"),
        ({"a/rows": VALUES}, None, "needs ids"),
        ({"weight": VALUES}, None, "not named"),
        ({"a/ids": VALUES[0], "a/rows": VALUES}, None, "is F16"),
        ({"a/ids": IDS, "a/rows": np.zeros((1, 12), np.uint8)}, None, "is U8"),
        ({"a/ids": IDS, "a/rows": VALUES[0]}, None, "2 axes"),
        ({"a/ids": IDS, "a/packed": np.full((1, 12), 255, np.uint8)}, None, "non-finite"),
        ({"a/ids": IDS, "a/packed": np.zeros((1, 12), np.uint8)}, {"a/format": "int8"}, "is fp32"),
        ({"a/ids": IDS, "a/rows": VALUES}, {"format_version": "3"}, "format version"),
    ],
)
def test_a_bad_delta_is_refused_by_its_cause(root, tensors, metadata, cause):
    with opened(root) as live, pytest.raises(cpu_tbe.InvalidInput, match=cause):
        live.update(safetensors.numpy.save(tensors, metadata))


@given(st.data())
def test_a_mangled_delta_is_read_or_refused(data):
    file = bytearray(encode_delta(fill([1, 2], 3)))
    file[data.draw(st.integers(0, len(file) - 1))] = data.draw(st.integers(0, 255))
    try:
        assert len(read_delta(np.frombuffer(file, np.uint8)).tables) == 2
    except cpu_tbe.InvalidInput as error:
        assert "delta" in str(error)


@pytest.mark.parametrize("kind", [None, "array", "hash"])
def test_a_diff_turns_the_old_weights_into_the_new(tmp_path, kind):
    pruning = kind and cpu_tbe.Pruning.from_array([-1, 3, 2, -1, 1, 0], kind)
    old, new = (
        save(tmp_path / n, v, rows=4, format="int8", pruning=pruning) for n, v in (("o", 1), ("n", [1, 2, 1, 3]))
    )
    delta = tmp_path / "delta"
    assert write_diff(old, new, delta).rows == {"a": 2, "b": 2}
    assert safetensors.numpy.load_file(delta)["a/ids"].tolist() == ([1, 4] if kind else [1, 3])
    with opened(old) as live:
        live.update(delta.read_bytes())
        for name, table in cpu_tbe.Model.load(new).tbe.tables.items():
            assert live.current().model.tbe.tables[name].packed().tobytes() == table.packed().tobytes()


@pytest.mark.parametrize("same_weights", [True, False])
def test_a_refresh_that_replays_deltas_keeps_their_chain(root, tmp_path, same_weights):
    steps = [root / "1", *(save(tmp_path / f"step-{n}", n + 1, producers={"p": n}) for n in (1, 2))]
    with opened(root) as live:
        for n in (1, 2):
            write_diff(steps[n - 1], steps[n], delta := tmp_path / f"delta-{n}")
            live.update(delta.read_bytes(), producer="p", sequence=n)
        digest = live.status().digest
        save(root / "2", 2 if same_weights else 9, producers={"p": 1})
        assert live.refresh().replayed_updates == 1
        assert digest and live.status().digest == (digest if same_weights else None)


def test_deltas_chain_and_the_wrong_base_is_refused(root, tmp_path):
    def delta(old, new, **options):
        write_diff(old, new, tmp_path / "delta", **options)
        return (tmp_path / "delta").read_bytes()

    one, two, three = root / "1", save(tmp_path / "two", 2), save(tmp_path / "three", 3)
    with opened(root) as live:
        with pytest.raises(WrongBase, match="has digest"):
            live.update(delta(two, three))
        live.update(delta(one, two))
        with pytest.raises(WrongBase, match="already equals"):
            live.update(delta(one, two))
    with opened(root) as live:
        live.update(fill([0], 9))
        with pytest.raises(WrongBase, match="other updates"):
            live.update(delta(two, three))
        live.rollback(1)
        live.update(delta(two, three))
        live.update(delta(one, two, any_base=True))
        live.update(delta(root / ".state" / live.export().path, one))
        assert (column(live), live.update(delta(one, one)).rows) == ([1] * ROWS, 0)


@pytest.mark.parametrize("change", [{"rows": 3}, {"dim": 4}, {"format": "fp16"}, {"names": "abc"}, {"names": "ba"}])
def test_diff_refuses_more_than_rows(root, tmp_path, change):
    with pytest.raises(cpu_tbe.InvalidInput, match="only table rows"):
        write_diff(root / "1", save(tmp_path / "new", **change), tmp_path / "delta")
    assert not (tmp_path / "delta").exists()


def test_diff_refuses_a_head_of_another_shape(dlrm, tmp_path):
    model = cpu_tbe.Model.load(dlrm["int8"])
    model.definition.head.tensors["top.2.bias"] = np.zeros(2, np.float32)
    model.save(tmp_path / "new")
    with pytest.raises(cpu_tbe.InvalidInput, match="other names or shapes"):
        write_diff(dlrm["int8"], tmp_path / "new", tmp_path / "delta")


def test_diff_lists_what_moved_most(tmp_path):
    def save_towers(name, plain, keyed, bias):
        keys, values = zip(*keyed.items(), strict=True)
        a = cpu_tbe.Table.from_float("a", np.outer(plain, [0, 3, 4]), "fp32")
        b = cpu_tbe.Table.from_float("b", np.outer(values, [1, 0, 0]), "fp32", keys=keys, capacity=9)
        (model := with_towers([a, b], 2)).update(head={"item.0.bias": tower_bias(bias)})
        model.save(tmp_path / name)
        return tmp_path / name

    old = save_towers("old", [1, 1, 0, 2, 1, 1], {"x": 10, "y": 4, "gone": 99}, 2)
    new = save_towers("new", [1.1, 1.2, 4, 5, 1.4, 1], {"new": 99, "y": 4, "x": -20}, 3)
    listed = [" ".join(line.split()) for line in run("diff", old, new, tmp_path / "delta").splitlines()]
    assert [line for line in listed if line.endswith(("%", " -"))] == [
        "b 30 300.0%",
        "a 25.1 189.8%",
        "b, key 'x' 30 300.0%",
        "a, row 2 20 -",
        "a, row 3 15 150.0%",
        "a, row 4 2 40.0%",
        "a, row 1 1 20.0%",
        "item.0.bias 1 50.0%",
    ]
