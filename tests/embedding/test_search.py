"""Search against a float64 sort of the decoded rows."""

import threading

import numpy as np
import pytest

import cpu_tbe
from cpu_tbe import TBE, Pruning, Table
from cpu_tbe.embedding.scan import Scan, scan_rows
from cpu_tbe.formats import BY_NAME
from tests.reference import FORMATS, HEADERLESS


def exact_scores(table, queries, metric="dot"):
    rows, queries = table.to_float().astype("f8"), np.asarray(queries, "f8")
    if metric == "cosine":
        rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300)
        queries = queries / np.linalg.norm(queries, axis=1, keepdims=True)
    return queries @ rows.T


def check_search(format, dim, metric, rows=9001):
    rng = np.random.default_rng(dim)
    table = Table.from_float("t", rng.standard_normal((rows, dim)) + 0.3, format)
    tbe, queries = TBE([table], threads=2), rng.standard_normal((50, dim), "f4")
    ids, scores = tbe.search("t", queries, 20, metric)
    exact = exact_scores(table, queries, metric)
    np.testing.assert_allclose(scores, -np.sort(-exact)[:, :20], atol=2e-6 * abs(exact).max())
    np.testing.assert_allclose(scores, np.take_along_axis(exact, ids, 1), atol=2e-6 * abs(exact).max())
    assert all(len(set(found)) == 20 for found in ids.tolist())
    alone = TBE([table], threads=1).search("t", queries[49:], 20, metric)
    assert (alone.ids == ids[49]).all()
    assert (alone.scores == scores[49]).all()
    listed = tbe.search("t", queries, 20, metric, allow=[np.union1d(ids, np.arange(0, rows, 2))] * 50)
    assert (listed.ids == ids).all()
    assert (listed.scores == scores).all()


@pytest.mark.parametrize("metric", ["dot", "cosine"])
@pytest.mark.parametrize("format", [*FORMATS, *HEADERLESS])
def test_every_format_matches_float64_whatever_its_batch_and_threads(format, metric):
    block = BY_NAME[format].block
    for dim in (block, 3 * block) if block else (3, 21, 603):
        check_search(format, dim, metric)


@pytest.mark.parametrize(
    ("format", "dim", "metric"), [("int8", 64, "dot"), ("int8", 21, "cosine"), ("int4", 21, "cosine")]
)
@pytest.mark.parametrize("spread", [1e-3, 1, 1e3])
def test_screening_loses_no_row(spread, format, dim, metric):
    """Alike rows, a few large values in a query, and negative scales leave its bound no room."""
    rng = np.random.default_rng(1)
    values = rng.standard_normal((40_000, dim))
    values[::2] = np.sign(values[::2])  # where the bound on a length is tightest
    packed = Table.from_float("t", 5 + spread * values, format).packed()
    packed[::3, 1] ^= 0x80
    packed[::101, :2] = 0
    tbe = TBE([Table.from_packed("t", packed, dim, format)])
    queries = rng.standard_normal((4, dim), "f4") ** np.array([[7], [7], [1], [1]], "f4")
    ids, scores = tbe.search("t", queries, 10_000, metric)  # so many that all are scored for most of the scan
    few = tbe.search("t", queries, 5, metric)
    assert (few.ids == ids[:, :5]).all()
    assert (few.scores == scores[:, :5]).all()
    exact = exact_scores(tbe.tables["t"], queries, metric)
    np.testing.assert_allclose(few.scores, -np.sort(-exact)[:, :5], atol=1e-5 * abs(exact).max())


def ladder(rows=10, **options):
    """Row n scores n."""
    return TBE([Table.from_float("t", np.arange(rows)[:, None] * np.eye(1, 4), "fp32", **options)])


UP = [[1, 0, 0, 0]]


def test_ties_go_to_the_lower_id_on_any_number_of_threads():
    weights = np.zeros((60_000, 64))
    weights[7::5] = 1
    for threads in (1, 2):
        ids, _ = TBE([Table.from_float("t", weights)], threads=threads).search("t", np.ones((8, 64)), 30)
        assert (ids == 7 + 5 * np.arange(30)).all()


@pytest.mark.parametrize("keys", [[5, -1, 9, -7], ["b", "ab", "c", "a"]])
def test_ties_go_to_the_lower_key(keys):
    tbe = TBE([Table.from_float("t", np.ones((4, 4)), keys=keys)])
    assert tbe.search("t", UP, 3).ids.tolist() == [sorted(keys)[:3]]


def test_filters_come_before_selection():
    ids, scores = ladder().search(
        "t",
        UP * 5,
        3,
        exclude=[[9, 7, 7], [], {4}, None, range(10)],
        allow=[None, [2, 5, 5, -1], [1, 2, 3, 4], [], None],
    )
    assert ids.tolist() == [[8, 6, 5], [5, 2, -1], [3, 2, 1], [-1] * 3, [-1] * 3]
    np.testing.assert_array_equal(scores, np.where(ids < 0, -np.inf, ids))


def test_long_filters():
    tbe, allowed = ladder(20_000), np.arange(0, 20_000, 2)
    ids, _ = tbe.search("t", UP * 2, 2, exclude=np.arange(19_000, 20_000).reshape(2, -1), allow=[allowed] * 2)
    assert ids.tolist() == [[19_998, 19_996], [19_498, 19_496]]


@pytest.mark.parametrize(("keys", "new", "nothing"), [(["a", None, "c", "d"], "e", None), ([10, None, -1, 40], 50, -1)])
def test_only_rows_that_hold_a_key_are_found(keys, new, nothing):
    tbe, down = ladder(4, keys=keys, capacity=100, fallback=1), [[-1, 0, 0, 0]]
    tbe.update({"t": {"delete": keys[:1]}})
    assert tbe.search("t", down, 3).ids.tolist() == [[keys[2], keys[3], nothing]]
    tbe.update({"t": {"keys": [new], "rows": [[2.5, 0, 0, 0]]}})
    ids, scores = tbe.search("t", down, 3, exclude=[[keys[2], keys[0]]], allow=[[new, *keys[2:], keys[0]]])
    assert (ids.tolist(), scores.tolist()) == ([[new, keys[3], nothing]], [[-2.5, -3, -np.inf]])


@pytest.mark.parametrize("kind", ["array", "hash"])
def test_a_pruned_table_answers_with_its_ids(kind):
    tbe = ladder(4, pruning=Pruning.from_array([-1, 2, -1, 0, 1], kind))
    assert tbe.search("t", UP * 2, 4, exclude=[[], [0, 1]]).ids.tolist() == [[1, 4, 3, -1], [4, 3, -1, -1]]
    with pytest.raises(cpu_tbe.InvalidInput, match="shares its stored row"):
        ladder(4, pruning=Pruning.from_array([0, 1, 1], kind)).search("t", UP)


def test_a_row_of_zeros_has_cosine_zero():
    assert ladder(3).search("t", [[-2, 0, 0, 0]], 3, "cosine").scores.tolist() == [[0, -1, -1]]


def test_no_queries():
    assert ladder().search("t", np.empty((0, 4)), 3).ids.shape == (0, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"table": "u"}, "unknown table 'u'"),
        ({"k": 0}, "k must be"),
        ({"k": 10_001}, "k must be"),
        ({"metric": "cosin"}, "did you mean 'cosine'"),
        ({"queries": [1, 0, 0, 0]}, "2 axes"),
        ({"queries": [[1, 0]]}, "has dim 4"),
        ({"queries": [[np.nan, 0, 0, 0]]}, "query 0 holds NaN"),
        ({"queries": [[3e38, 0, 0, 0]]}, "overflows"),
        ({"queries": [[-3e38, 0, 0, 0]], "k": 1}, "overflows"),
        ({"queries": [[0, 0, 0, 0]], "metric": "cosine"}, "all zeros"),
        ({"exclude": [[10]]}, "id 10 is outside"),
        ({"exclude": [3]}, r"exclude\[0\]"),
        ({"allow": [[1], [2]]}, "each of the 1 queries"),
        ({"allow": [[1.5]]}, "must be integers"),
        ({"queries": np.zeros((2000, 4)), "k": 10_000}, "results"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(cpu_tbe.InvalidInput, match=message):
        ladder().search(**{"table": "t", "queries": UP} | options)


def test_too_much_work_is_refused():
    with pytest.raises(cpu_tbe.InvalidInput, match="the limit is 4,294,967,296"):
        ladder(100_000).search("t", np.zeros((50_000, 4)), 1)


def test_each_answer_is_from_one_revision_and_both_sides_progress():
    rows = 30_000
    tbe, stop = TBE([Table.from_float("t", np.zeros((rows, 16)), "fp32")]), threading.Event()

    def write():
        while not stop.is_set():
            tbe.update({"t": (np.arange(0, rows, 300), np.full((100, 16), tbe.revision + 1, "f4"))})

    writer, seen = threading.Thread(target=write), set()
    writer.start()
    try:
        while len(seen) < 50:
            scores = tbe.search("t", np.eye(3, 16), 100).scores
            assert (scores == scores[0, 0]).all()
            seen.add(scores[0, 0])
    finally:
        stop.set()
        writer.join()


def test_a_table_on_ssd_is_refused(tmp_path):
    cpu_tbe.Model.from_tbe(ladder(1000)).save(tmp_path / "1")
    with pytest.raises(cpu_tbe.InvalidInput, match="'t' is on SSD"):
        cpu_tbe.Model.load(tmp_path / "1", storage={"t": cpu_tbe.SSD(1 << 20)}).tbe.search("t", UP)


def test_writes_made_together_wait_for_one_search_and_not_one_each():
    tbe, seen = ladder(), []
    lock, row = tbe.plan.lock, {"t": ([0], np.zeros((1, 4)))}

    def look():
        with lock.without_writers():
            seen.append(tbe.revision)

    with lock.writing_together():
        tbe.update(row)
        (reader := threading.Thread(target=look)).start()
        reader.join(0.1)
        tbe.update(row)
    reader.join()
    assert seen == [2]


def test_a_long_read_can_start_another_while_a_writer_waits():
    tbe = ladder()
    with tbe.plan.lock.without_writers():
        (writer := threading.Thread(target=tbe.update, args=({"t": ([0], [[99, 0, 0, 0]])},))).start()
        writer.join(0.1)
        assert tbe.search("t", UP, 1).ids == 9
    writer.join()
    assert tbe.search("t", UP, 1).ids == 0


@pytest.mark.parametrize("dim", [2, 21, 603])
@pytest.mark.parametrize("format", ["fp32", "bf16"])
def test_a_cosine_does_not_depend_on_the_size_of_its_row(format, dim):
    rng, sizes = np.random.default_rng(dim), [1e-39, 1e-25, 1e-18, 1e-15, 1, 0, 1e17, 1e19, 1e25, 1e38]
    directions = np.vstack([np.ones((len(sizes), dim)), rng.uniform(-1, 1, (29 * len(sizes), dim))])
    table = Table.from_float("t", directions * np.resize(sizes, (len(directions), 1)), format)
    queries = np.vstack([np.ones(dim), rng.standard_normal((3, dim)) * [[1e-30], [1], [1e30]]]).astype("f4")
    ids, scores = TBE([table]).search("t", queries, len(directions), "cosine")
    np.testing.assert_allclose(scores, np.take_along_axis(exact_scores(table, queries, "cosine"), ids, 1), atol=2e-6)
    assert scores[0, ids[0] == 1] == pytest.approx(1)
    assert (TBE([table]).search("t", queries[:1], len(directions), "cosine").scores == scores[0]).all()


@pytest.mark.parametrize("keys", [["a", "b", "<unknown>"], [5, 6, -1]])
def test_a_placeholder_is_never_found(keys):
    tbe = ladder(3, keys=keys, fallback=2)
    ids, scores = tbe.search("t", UP * 3, 3, exclude=[None, keys[:1], None], allow=[None, None, keys[1:]])
    assert [row[real].tolist() for row, real in zip(ids, scores > -np.inf, strict=True)] == [
        [keys[1], keys[0]],
        [keys[1]],
        [keys[1]],
    ]


@pytest.mark.parametrize("what", ["exclude", "allow"])
def test_keys_of_a_filter_that_the_table_lacks_are_counted_and_named(what):
    tbe = ladder(3, keys=["0042", "107", "a"])
    found = tbe.search("t", UP * 2, 3, **{what: [["a", "A", 9], ["b", "A"]]})
    assert (found.unmatched, found.unmatched_keys) == (4, ["A", "9", "b"])
    assert tbe.search("t", UP, 3, **{what: [["a", 107]]}).unmatched == 0
    for given, held in [(42, "0042"), ("042", "0042"), ("0107", "107"), ("107.0", "107")]:
        with pytest.raises(cpu_tbe.BadId, match=rf"{what}\[0\]: '{given}' is no key of table 't', but '{held}' is"):
            tbe.search("t", UP, 3, **{what: [["a", given]]})


def test_a_deletion_of_a_misspelled_key_is_refused():
    tbe = ladder(3, keys=["0042", "107", "a"])
    with pytest.raises(cpu_tbe.BadId, match="delete: '42' is no key of table 't', but '0042' is"):
        tbe.update({"t": {"delete": [107, 42]}})
    tbe.update({"t": {"delete": [107, 43]}})
    assert tbe.search("t", UP, 3).ids.tolist() == [["a", "0042", None]]


@pytest.mark.parametrize("metric", ["dot", "cosine"])
@pytest.mark.parametrize("format", ["int8", "fp16"])
@pytest.mark.parametrize("share", [0, 0.01, 0.1, 0.97, "by stretches"])
def test_a_bitmap_gives_the_best_of_the_rows_that_it_holds(format, metric, share):
    rng, rows = np.random.default_rng(2), 40_037
    table = Table.from_float("t", rng.standard_normal((rows, 21)), format)
    queries = rng.standard_normal((3, 21), "f4")
    queries /= np.linalg.norm(queries, axis=1, keepdims=True)
    exact = exact_scores(table, queries, metric)
    passes = rng.random(rows) < (np.arange(rows) // 5000 % 3 / 2.1 if share == "by stretches" else share)
    held, excluded = np.packbits(passes, bitorder="little"), np.flatnonzero(exact[0] > 0.5)[::2]
    for count, k, threads, allowed in [(1, 500, 1, None), (3, 7, 2, None), (1, 1, 2, np.arange(0, rows, 3))]:
        scan = Scan(queries[:count], k, metric == "cosine", rows, [excluded] * count, [allowed] * count, held)
        found, scores = scan_rows(table.codec, table.data, scan, threads)
        counts = passes & ~np.isin(np.arange(rows), excluded)
        counts &= allowed is None or np.isin(np.arange(rows), allowed)
        wanted = np.where(counts, exact[:count], -np.inf)
        np.testing.assert_allclose(scores, -np.sort(-wanted)[:, :k], atol=1e-5)
        np.testing.assert_allclose(
            scores, np.where(found < 0, -np.inf, np.take_along_axis(wanted, found, 1)), atol=1e-5
        )
        assert len(set(found[0].tolist()) - {-1}) == min(k, counts.sum())
