import mmap
import pickle
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cpu_tbe
from cpu_tbe import TBE, Feature, Pruning, Table
from cpu_tbe.embedding.codec import RowCodec
from tests.reference import FORMATS, T, assert_pooled, pool, random_bags, values_of

DIMS = [1, 3, 8, 13, 64, 100, 259]


@cache
def table_of(format, dim):
    return Table.from_float(f"{format}x{dim}", np.random.default_rng(dim).standard_normal((23, dim)), format)


@pytest.fixture
def tbe():
    return TBE([Table.from_float("T", T, "fp16")])


def features_over(draws):
    tables = [pickle.loads(pickle.dumps(table_of(*shape))) for shape in dict.fromkeys(draw[:2] for draw in draws)]
    return tables, [Feature(f"f{n}", f"{format}x{dim}", pooling) for n, (format, dim, pooling) in enumerate(draws)]


def shapes(*poolings):
    return st.lists(st.tuples(*map(st.sampled_from, (FORMATS, DIMS, poolings))), min_size=1, max_size=5)


options = {"seed": st.integers(0, 2**32), "weighted": st.booleans(), "dtype": st.sampled_from([np.int32, np.int64])}


def expected_for(tbe, ids, offsets, weights, sizes):
    firsts = np.cumsum([0, *sizes])
    for n, feature in enumerate(tbe.features):
        bounds = offsets[firsts[n] : firsts[n + 1] + 1]
        mine = np.where((np.arange(len(ids)) >= bounds[0]) & (np.arange(len(ids)) < bounds[-1]), ids, -1)
        yield pool(values_of(tbe.tables[feature.table]), mine, bounds, weights, feature.pooling)


@given(draws=shapes("sum", "mean"), batch=st.integers(0, 40), longest=st.sampled_from([1, 6, 70]), **options)
def test_any_mix_of_features_matches_float64(draws, batch, longest, seed, weighted, dtype):
    rng, tbe = np.random.default_rng(seed), TBE(*features_over(draws))
    ids, offsets = random_bags(rng, [23] * len(draws), [batch] * len(draws), longest, dtype, padding=seed % 2)
    weights = rng.standard_normal(len(ids)).astype(np.float32) if weighted else None
    found = tbe.lookup(ids, offsets.astype([np.int32, np.int64][seed % 3 == 0]), weights)
    assert found.dtype == np.float32
    columns = np.split(found, np.cumsum([dim for _, dim, _ in draws])[:-1], axis=1)
    for pooled, expected in zip(columns, expected_for(tbe, ids, offsets, weights, [batch] * len(draws)), strict=True):
        assert_pooled(pooled, expected)


@given(draws=shapes("sum", "mean", "none"), **options)
def test_variable_batches_match_float64(draws, seed, weighted, dtype):
    rng, tbe = np.random.default_rng(seed), TBE(*features_over(draws))
    sizes = rng.integers(0, 9, len(draws)).tolist()
    ids, offsets = random_bags(rng, [23] * len(draws), sizes, dtype=dtype)
    weights = rng.standard_normal(len(ids)).astype(np.float32) if weighted else None
    found = tbe.lookup_variable(ids, offsets, sizes, weights)
    for pooled, expected in zip(found, expected_for(tbe, ids, offsets, weights, sizes), strict=True):
        assert_pooled(pooled, expected)


@pytest.mark.parametrize("format", FORMATS)
def test_the_widest_rows(format):
    rng, tbe = np.random.default_rng(0), TBE(*features_over([(format, 8192, "mean"), (format, 8191, "sum")]))
    ids, offsets = random_bags(rng, [23, 23], [5, 5])
    found = np.split(tbe.lookup(ids, offsets), [8192], axis=1)
    for own, expected in zip(found, expected_for(tbe, ids, offsets, None, [5, 5]), strict=True):
        assert_pooled(own, expected)


def test_one_very_long_bag():
    table, ids = table_of("int8", 13), np.random.default_rng(0).integers(0, 23, 200_000)
    offsets = np.array([0, 1, len(ids) - 1, len(ids)])
    assert_pooled(TBE([table]).lookup(ids, offsets), pool(values_of(table), ids, offsets))


def test_ranks_come_out_in_rank_then_feature_order():
    tbe = TBE(
        [Table.from_float(name, np.arange(9)[:, None] * np.ones(dim), "fp32") for name, dim in (("a", 1), ("b", 2))]
    )
    flat = tbe.lookup_variable(range(1, 8), range(8), [[2, 1], [1, 3]])
    assert flat.tolist() == [1, 2, 4, 4, 3, 5, 5, 6, 6, 7, 7]


def test_inverse_indices_expand_distinct_bags(tbe):
    two = TBE(tbe.tables.values(), [Feature("user", "T"), Feature("item", "T")])
    found = two.lookup_variable([0, 1, 2, 3], [0, 2, 3, 4], [1, 2], inverse_indices=[[0, 0, 0], [1, 0, 1]])
    np.testing.assert_array_equal(found, np.hstack([[T[0] + T[1]] * 3, T[[3, 2, 3]]]))
    with pytest.raises(cpu_tbe.BadId, match=r"feature 'user': inverse index 1 is outside its bags, \[0, 1\)"):
        two.lookup_variable([0, 1, 2, 3], [0, 2, 3, 4], [1, 2], inverse_indices=[[0, 1], [0, 1]])


@pytest.mark.parametrize("sizes", [[1], [3, 0], [-1, 3], [2**62, 2**62], [[1], [1, 0]], [1.0, 1.0], [], [[], []], None])
def test_bad_batch_sizes(tbe, sizes):
    two = TBE(tbe.tables.values(), [Feature("user", "T"), Feature("item", "T")])
    with pytest.raises(cpu_tbe.InvalidInput, match="batch_sizes"):
        two.lookup_variable([0, 1], [0, 1, 2], sizes)


def test_sequences(tbe):
    tables = [*tbe.tables.values(), Table.from_float("U", T + 1, "int4")]
    unpooled = TBE(tables, [Feature("U", pooling="none"), Feature("T", pooling="none")])
    np.testing.assert_array_equal(unpooled.lookup([3, -1, 0, 2], [0, 2, 2, 3, 4]), [T[3] + 1, [0] * 4, T[0], T[2]])
    assert unpooled.lookup([], [0]).shape == (0, 4)
    with pytest.raises(cpu_tbe.BadOffsets, match="must not decrease"):
        unpooled.lookup([3, 1, 0, 2], [0, 3, 2, 3, 4])
    with pytest.raises(cpu_tbe.InvalidInput, match="lookup_variable returns an array for each"):
        TBE(tables, [Feature("U"), Feature("T", pooling="none")]).lookup([0, 0], [0, 1, 2])


@pytest.mark.parametrize("format", FORMATS)
def test_narrow_outputs_are_the_rounded_fp32_result(format):
    tables, features = features_over([(format, 13, "mean")])
    ids, offsets = random_bags(np.random.default_rng(0), [23], [200])
    exact = TBE(tables, features).lookup(ids, offsets)
    halves = TBE(tables, features, output="fp16").lookup(ids, offsets)
    np.testing.assert_array_equal(halves, exact.astype(np.float16), strict=True)
    brains = TBE(tables, features, output="bf16").lookup(ids, offsets)
    np.testing.assert_array_equal(brains, (exact.view(np.uint32) + 0x8000 >> 16).astype(np.uint16), strict=True)


def test_fp16_output_refuses_to_overflow():
    with pytest.raises(cpu_tbe.BadValue, match="65504"):
        TBE([Table.from_float("t", [[60000]], "fp16")], output="fp16").lookup([0, 0], [0, 2])


def test_empty_bags_and_means(tbe):
    mean = TBE(tbe.tables.values(), [Feature("T", pooling="mean")])
    zeros = [0] * 4
    assert mean.lookup([0, 1, 2], [0, 0, 2, 2, 3, 3]).tolist() == [zeros, [7.5, 7.5, 6, 9], zeros, [1, 16, 4, 7], zeros]
    assert mean.lookup([0, -1], [0, 2]).tolist() == [[0, 7.5, 1.5, 3]]
    assert mean.lookup([], [0]).shape == (0, 4)


def test_features_out_of_table_order(tbe):
    tables = [*tbe.tables.values(), Table.from_float("U", np.arange(40)[:, None] * np.ones(2))]
    mixed = TBE(tables, [Feature("a", "U"), Feature("b", "T"), Feature("c", "U")])
    assert mixed.lookup([31, 3, 39], [0, 1, 2, 3]).tolist() == [[31, 31, -15, 0, -5, -10, 39, 39]]


@pytest.mark.parametrize(
    ("ids", "offsets", "message"),
    [
        ([0, 1, 2], [0, 3, 1, 3], "feature 'T': offsets must not decrease, but 1 follows 3"),
        ([], [0, 2, 0], "must not decrease"),
        ([0, 1, 2], [0, 2], "must end at the number of ids, 3, not 2"),
        ([0, 1, 2], [0, 4], "must end at"),
        ([0, 1, 2], [1, 3], "must start at 0"),
        ([0, 1, 2], [0, -(2**63), 2**63 - 1, 3], "must not decrease"),
        ([0, 1, 2], [0, 2**32 + 3], "must end at"),
        ([0], [0, 2**64], "does not fit"),
        ([], [], "cannot be empty"),
    ],
)
def test_bad_offsets_are_refused_and_the_next_call_works(tbe, ids, offsets, message):
    with pytest.raises(cpu_tbe.BadOffsets, match=message):
        tbe.lookup(ids, offsets)
    np.testing.assert_array_equal(tbe.lookup([1], [0, 1]), T[1:2])


@pytest.mark.parametrize("bad", [4, -2, 4294967297, 2**31, -(2**31), -(2**32), 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("position", [0, 7, 8, 20, 30_000])
def test_ids_out_of_range(tbe, bad, position):
    for dtype in [np.int64] + [np.int32] * (-(2**31) <= bad < 2**31):
        ids = np.zeros(max(21, position + 9), dtype)
        ids[position] = bad
        with pytest.raises(cpu_tbe.BadId, match=rf"table 'T': id {bad} at position {position} is outside \[0, 4\)"):
            tbe.lookup(ids, np.arange(len(ids) + 1))
        assert ids[position] == bad


@pytest.mark.parametrize(
    "ids", [[2**64 - 1], np.array([2**64 - 1], np.uint64), [2**70], [-1, 2**63], [1.0], [True], ["1"], [None], [[1]], 1]
)
def test_ids_are_never_wrapped_or_rounded(tbe, ids):
    with pytest.raises(cpu_tbe.InvalidInput, match="indices"):
        tbe.lookup(ids, [0, np.size(ids)])


def test_views_read_like_contiguous_copies(tbe):
    misaligned = np.frombuffer(b"\0" + np.array([3, 1, 2]).tobytes(), np.int64, offset=1)
    strided, readonly = np.array([3, 9, 1, 9, 2])[::2], np.frombuffer(np.array([3, 1, 2]).tobytes(), np.int64)
    for ids in (misaligned, strided, readonly, np.array([3, 1, 2], ">i4"), np.array([3, 1, 2], np.uint8)):
        found = tbe.lookup(ids, np.array([0, 9, 2, 9, 3], np.int16)[::2], np.array([1.0, 9, 1, 9, 2])[::2])
        np.testing.assert_array_equal(found, [T[3] + T[1], 2 * T[2]])


@pytest.mark.parametrize("weights", [[1, np.nan], [1, -np.inf], [1, 1e39], [1], [[1, 1]], ["a", "b"]])
def test_bad_weights(tbe, weights):
    with pytest.raises(cpu_tbe.InvalidInput, match="weight"):
        tbe.lookup([0, 1], [0, 2], weights)


def test_skipping_bad_ids_is_opt_in_and_counted(tbe):
    skipping = TBE(tbe.tables.values(), on_bad_id="skip")
    ids = np.tile([1, 4, -1, -7, 2**40], 10_000)
    np.testing.assert_array_equal(skipping.lookup(ids, np.arange(0, len(ids) + 1, 5)), np.tile(T[1], (10_000, 1)))
    assert (skipping.skipped_ids, tbe.skipped_ids) == (30_000, 0)
    with pytest.raises(cpu_tbe.BadOffsets):
        skipping.lookup([9], [0, 2])


def test_out_is_filled_or_left_untouched(tbe):
    ids, offsets, out = np.ones(50_000, np.int64), np.arange(50_001), np.full((50_000, 4), 7, np.float32)
    ids[-1] = 4
    with pytest.raises(cpu_tbe.BadId):
        tbe.lookup(ids, offsets, out=out)
    assert (out == 7).all()
    assert tbe.lookup(ids % 3, offsets, out=out) is out
    assert (out == T[1]).all()


def test_bad_out(tbe):
    locked, shared = np.zeros((2, 4), np.float32), np.zeros(8, np.int32)
    locked.flags.writeable = False
    for out in (
        np.zeros((1, 4), "f4"),
        np.zeros((2, 4)),
        np.zeros((4, 2), "f4").T,
        locked,
        [0],
        shared.view("f4").reshape(2, 4),
    ):
        with pytest.raises(cpu_tbe.InvalidInput, match="out "):
            tbe.lookup(shared[:2], [0, 1, 2], out=out)


@pytest.mark.parametrize("kind", ["array", "hash"])
@pytest.mark.parametrize("format", FORMATS)
def test_pruned_tables(kind, format):
    rng, stored = np.random.default_rng(0), table_of(format, 13)
    remapping = np.where(rng.random(500) < 0.5, rng.integers(0, 23, 500), -1)
    pruned = Table.from_packed("p", stored.packed(), 13, format, pruning=Pruning.from_array(remapping, kind))
    tbe = TBE([pruned], [Feature("p", pooling="mean")])
    ids, offsets = random_bags(rng, [500], [100])
    rows = np.where(ids < 0, -1, remapping[ids])
    assert_pooled(tbe.lookup(ids, offsets), pool(values_of(stored), rows, offsets, pooling="mean"))
    with pytest.raises(cpu_tbe.BadId, match=r"id 500 .* outside \[0, 500\)"):
        tbe.lookup([500], [0, 1])


def test_a_hash_map_covers_a_huge_id_space():
    tbe = TBE([Table.from_float("T", T, "fp16", pruning=Pruning.from_kept([2**62, 5, 2**40, 0], rows=2**63 - 1))])
    np.testing.assert_array_equal(tbe.lookup([2**40, 2**62, 6, 0], range(5)), [T[2], T[0], [0] * 4, T[3]])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda t: Table.from_float("p", T, pruning=Pruning.from_array([0, 4])), r"names row 4, outside \[0, 4\)"),
        (lambda t: Pruning.from_array([0, -2]), "holds -2"),
        (lambda t: Pruning.from_kept([3, 3], 9), "keeps id 3 twice"),
        (lambda t: Pruning.from_kept([9], 9), "keeps id 9"),
        (lambda t: TBE([]), "at least one table"),
        (lambda t: TBE(t), "must be a list"),
        (lambda t: TBE([t, t]), "two tables are named 'T'"),
        (lambda t: TBE([t], [Feature("f", "U")]), "unknown table for feature 'f'"),
        (lambda t: TBE([t], [Feature("T"), Feature("T")]), "two features"),
        (lambda t: TBE([t], [Feature("T", pooling="max")]), "unknown pooling"),
        (lambda t: TBE([t], threads=0), "threads must be"),
        (lambda t: TBE([t], output="int8"), "unknown output"),
        (lambda t: TBE([t], on_bad_id="zero"), "unknown on_bad_id"),
        (lambda t: TBE([t], [Feature("a", "T"), Feature("b", "T")]).lookup([0], [0, 1]), r"2 \* batch \+ 1 offsets"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(cpu_tbe.Error, match=message):
        make(Table.from_float("T", T))


def test_a_table_over_4_gib():
    rows, codec = 70_000_000, RowCodec("big", 64, "int8")
    untouched = np.frombuffer(mmap.mmap(-1, rows * 68, access=mmap.ACCESS_COPY), np.uint8)  # costs no memory
    tbe, ids = TBE([Table(codec, untouched.reshape(rows, 68))]), np.arange(rows - 20, rows, dtype=np.int32)
    values = np.arange(1, 21)[:, None] * np.ones(64)
    tbe.update({"big": (ids, values)})
    np.testing.assert_array_equal(tbe.lookup(ids, range(21)), values)
    assert untouched[-68:].any()


def test_a_pickled_tbe_has_its_own_tables(tbe):
    twin = pickle.loads(pickle.dumps(tbe))
    tbe.update({"T": ([0], [[9] * 4])})
    np.testing.assert_array_equal(twin.lookup([0], [0, 1]), T[:1])
