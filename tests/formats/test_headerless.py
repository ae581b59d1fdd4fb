"""int8x and int4x: their bytes, their error, what they refuse, and every place that rows can be."""

import json
import re

import numpy as np
import pytest

import cpu_tbe
from cpu_tbe import SSD, TBE, Feature, Model, Table
from cpu_tbe.kernels import driver
from cpu_tbe.system.arrays import address_of
from tests.live.models import opened
from tests.quant.commands import converted, refused, run, saved, write_csv
from tests.reference import HEADERLESS, assert_pooled, decode, pool, quantize, random_bags, values_of

each_format = pytest.mark.parametrize("format", HEADERLESS)


def normal(rows, dim, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, dim), np.float32)


def rms(errors, axis=None):
    return np.sqrt(np.square(errors).mean(axis))


def test_the_worked_example():
    row = np.zeros((1, 32), np.uint8)
    row[0, [3, 14, 15, 16]] = 0x01, 0x01, 0x10, 0xE8
    expected = np.full(64, -7.0)
    expected[[6, 28, 31, 32, 33]] = -6, -6, -6, 1, 7
    assert Table.from_packed("t", row, 64, "int4x").to_float()[0].tolist() == expected.tolist()


@each_format
def test_any_bytes_decode_as_specified_in_numpy_and_in_a_kernel(format):
    packed = np.random.default_rng(0).integers(0, 256, (4000, 16 * int(format[3])), np.uint8)
    packed[0] = 0
    table, expected = Table.from_packed("t", packed, 128, format), decode(packed, format, 128)
    assert not expected[0].any()
    np.testing.assert_array_equal(table.to_float(), expected)
    np.testing.assert_array_equal(TBE([table]).lookup(np.arange(4000), np.arange(4001)), expected)


@pytest.mark.parametrize(("format", "dim", "most"), [("int8x", 64, 1.17), ("int8x", 128, 1.06), ("int4x", 128, 0.97)])
@pytest.mark.parametrize("size", [1e-3, 1, 100])
def test_the_error_is_near_that_of_min_and_max(format, dim, most, size):
    values = normal(500, dim) * np.float32(size)
    plain = decode(quantize(values, int(format[3])), format[:4], dim)
    assert rms(values_of(Table.from_float("t", values, format)) - values) <= most * rms(plain - values)


@each_format
def test_rows_of_every_usual_shape_are_held_within_the_stated_error(format):
    rng, values = np.random.default_rng(1), normal(300, 64)
    shapes = [
        rng.random(values.shape) + rng.uniform(-6, 6, (300, 1)),
        np.maximum(values, 0),
        np.sign(values),
        values * (rng.random(values.shape) < 0.03),
        values * 10.0 ** rng.uniform(-30, 2, (300, 1)),
        rng.standard_t(2, values.shape).clip(-500, 500),
    ]
    rows = np.concatenate(shapes).astype(np.float32)
    steps = np.maximum(np.ptp(rows, axis=1) / (2 ** int(format[3]) - 1), 2.0**-24)
    assert (rms(values_of(Table.from_float("t", rows, format)) - rows, axis=1) <= 2.001 * steps / 12**0.5).all()
    constant = np.broadcast_to(values[:, :1], values.shape)
    assert (rms(values_of(Table.from_float("t", constant, format)) / constant - 1, axis=1) < 0.006).all()
    assert not Table.from_float("t", np.zeros((2, 64)), format).packed().any()


@each_format
@pytest.mark.parametrize(
    ("row", "words"),
    [
        (100 + normal(1, 128) / 100, "spans 99.9"),
        (normal(1, 128) * 1e5, "spans -"),
        (np.full(128, 1e30), r"spans 1e\+30"),
        (np.resize([-3e38, 3e38], 128), r"spans -3e\+38"),
        (np.where(np.arange(128) == 99, np.nan, 0), "holds nan"),
        (np.where(np.arange(128) == 0, -np.inf, 1), "holds -inf"),
    ],
)
def test_a_row_that_it_cannot_hold_well_is_refused_by_name(format, row, words):
    rows = normal(4, 128)
    tbe = TBE([Table.from_float("t", rows, format)])
    before, rows[2] = tbe.tables["t"].packed(), row
    with pytest.raises(cpu_tbe.BadValue, match=f"table 't': row 2 {words}.*{format} holds"):
        Table.from_float("t", rows, format)
    with pytest.raises(cpu_tbe.BadValue, match=f"table 't': row 1 {words}"):
        tbe.update({"t": ([3, 2, 1, 0], rows)})
    assert (tbe.tables["t"].packed() == before).all() and tbe.revision == 0


@each_format
@pytest.mark.parametrize("dim", [1, 32, 60, 96])
def test_other_dims_are_refused_by_name(format, dim):
    with pytest.raises(cpu_tbe.InvalidInput, match=f"table 't' has dim {dim}, but {format} needs a multiple of 64"):
        Table.from_float("t", normal(2, dim), format)


@each_format
@pytest.mark.parametrize("dim", [64, 128, 320])
def test_every_kernel_gives_the_same_bits(format, dim):
    table, rng = Table.from_float("t", normal(50, dim) * np.logspace(-2, 1, dim), format), np.random.default_rng(0)
    tbe = TBE([table], [Feature("t", pooling="mean")], threads=1)
    tbe.plan.tuner.notice = lambda *_: None
    for ids, offsets in (random_bags(rng, [50], [30]), (np.arange(50), np.arange(51))):
        weights, results = rng.standard_normal(len(ids), np.float32), set()
        assert_pooled(tbe.lookup(ids, offsets, weights), pool(values_of(table), ids, offsets, weights, "mean"))
        for choices in ((0, 0), (1, 0), (0, 1)):
            tbe.plan.descriptors[:, [driver.STREAMS, driver.EXPECT_ONE_ID]] = choices
            results.add(tbe.lookup(ids, offsets).tobytes())
        assert results == {tbe.lookup(ids, offsets, np.ones(len(ids))).tobytes()}


def save(folder, rows):
    odd = Table.from_float("odd", normal(3, 5))
    Model.from_tbe(TBE([odd, *(Table.from_float(format, rows, format) for format in HEADERLESS)])).save(folder)
    return folder


def test_snapshots_the_ssd_tier_and_deltas(tmp_path):
    rows = normal(200, 128)
    first = save(tmp_path / "m/1", rows)
    rows[[3, 77]] = normal(2, 128, seed=1)
    columns = {format: [[3, 5], [77]] for format in HEADERLESS}
    expected = Model.load(save(tmp_path / "second", rows)).lookup(columns)
    assert json.loads((first / "manifest.json").read_text())["format_version"] == 2
    assert not [key for key in cpu_tbe.weights_spec(first) if "x.weight_q" in key]
    assert "4 rows" in run("diff", first, tmp_path / "second", tmp_path / "delta")
    mapped, on_ssd = Model.load(first), Model.load(first, storage=dict.fromkeys(HEADERLESS, SSD(2, 4)))
    for model in (mapped, on_ssd):
        model.update(dict.fromkeys(HEADERLESS, ([3, 77], rows[[3, 77]])))
    with opened(tmp_path / "m") as live:
        live.update((tmp_path / "delta").read_bytes())
        served = live.current().model
        for model in (mapped, on_ssd, served):
            np.testing.assert_equal(model.lookup(columns), expected)
    tables = [Table.from_float("t", rows, "int8x"), mapped.tbe.tables["int8x"], served.tbe.tables["int4x"]]
    assert [address_of(table.data) % 64 for table in tables] == [0] * 3


def formats_of(model):
    return {name: table.format for name, table in model.tbe.tables.items()}


def test_convert_refuses_by_name(tmp_path):
    state = {"wide": normal(9, 64), "narrow": normal(9, 16)}
    assert "'narrow' has dim 16" in refused(saved(tmp_path, state), "--format", "int8x")
    state["wide"][5] += 1000
    assert "'wide': row 5 spans" in refused(saved(tmp_path, state), config='tables.wide.format = "int4x"')


def test_rows_that_fbgemm_packed_are_never_taken_for_these(tmp_path):
    checkpoint, config = saved(tmp_path, {"t": quantize(normal(9, 60), 8)}), 'tables.t = {layout = "torchrec", dim = 64'
    assert "does not hold int8x rows" in refused(checkpoint, "--format", "int8x", config=config + "}")
    assert "FBGEMM and PyTorch do not have" in refused(checkpoint, config=config + ', packed = "int8x"}')


@pytest.mark.parametrize("sampled", [False, True])
def test_a_budget_takes_them_only_where_the_config_names_them(tmp_path, sampled):
    state = {"plain": normal(100, 64), "named": normal(100, 64)}
    sample = write_csv(tmp_path / "rows.csv", dict.fromkeys(state, range(10)))
    flags = ["--budget", 6400 + 6400, *(["--sample", sample] if sampled else [])]
    model = converted(saved(tmp_path, state), *flags, config='tables.named.format = "int8x"')
    assert formats_of(model) == {"plain": "fp8", "named": "int8x"}


def test_convert_suggests_them_only_where_they_would_pay(tmp_path):
    state = {"users": normal(100_000, 64), "shifted": normal(20_000, 64) + 100, "odd": normal(20_000, 60)}
    state |= {"small": normal(100, 64), "wide": normal(2500, 512)}
    (advice,) = re.findall("int8x would.*", run("convert", saved(tmp_path, state), tmp_path / "large"))
    assert "1 cache line for a row, not 2, with up to 1.1" in advice and advice.endswith("['users']")
    assert "int8x" not in run("convert", saved(tmp_path, {"users": state["users"][:20_000]}), tmp_path / "cached")
