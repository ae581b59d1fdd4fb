"""Features that read keyed tables. A keyed table must give what a vocabulary of the same entries gives."""

import pickle
import random

import numpy as np
import pyarrow as pa
import pytest
import xxhash

import cpu_tbe
from cpu_tbe.graph.definition import LOOKUP, Graph, Input, Node, Output
from cpu_tbe.inputs.batch import Batch
from cpu_tbe.inputs.vocabulary import Vocabulary
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.heads import Head
from cpu_tbe.model.heads.imported import Imported, imported_head
from cpu_tbe.snapshot.config import FeatureConfig, InputConfig
from tests.embedding.keyed import DIM, by_key, contents, eviction_order, keyed_table, rows_of

TEXTS, INTEGERS = ["<unk>", "a", "Zoë", "41", "b" * 40], [0, -1, 2**63 - 1, 41, -(2**63)]
VALUES = [1, 10, 100, 1000, 10_000]
ROWS = {"table": "t", "shape": [DIM]}


def model_of(table, head=None, vocabulary=None, **feature):
    config = FeatureConfig(table="t", ids="vocab" if vocabulary else "key", **feature)
    features = {"plain": FeatureConfig(table="p", optional=True), "f": config}
    definition = Definition(
        InputConfig(features=features), {"f": Vocabulary.of(vocabulary)} if vocabulary else {}, head
    )
    return cpu_tbe.Model([table, cpu_tbe.Table.from_float("p", rows_of([3, 4]), "fp32")], definition, 1)


def graph_head(nodes, shape=(), tensors=None):
    nodes = [Node(op, reads.split(), [made], *rest) for op, reads, made, *rest in nodes]
    lengths = {size: 2 for size in shape if isinstance(size, str)}
    graph = Graph(
        inputs=[Input("f", "int", "f", list(shape))], nodes=nodes, outputs={"y": Output("y")}, lengths=lengths
    )
    return imported_head(graph, {name: np.array(x) for name, x in (tensors or {}).items()}, Imported(outputs={}))


MLP = Head(
    "mlp",
    {"mlp.0.weight": np.ones((1, 2 * DIM), "f4"), "mlp.0.bias": np.zeros(1, "f4")},
    {"activation": "none", "inputs": ["plain", "f"]},
)
SUMMED = [(LOOKUP, "f", "rows", ROWS), ("ReduceSum", "rows axes", "y", {"keepdims": 0})], {"axes": [1]}
FITTED = {"length": 3, "padding": 0, "pad": "left", "keep": "first"}
RULES = [
    (None, {}),
    (None, {"unknown": 0, "missing": 0, "pooling": "mean"}),
    (None, {"unknown": "skip", "missing": -1, "pooling": "mean", "weights": "w"}),
    (MLP, {"unknown": -1, "separator": "|", "padding": 0, "pooling": "mean"}),
    (MLP, {"unknown": "skip", "length": 2, "keep": "last", "weights": "w"}),
    (MLP, {"length": 2}),
    (graph_head([(LOOKUP, "f", "y", ROWS)]), {"pooling": "none", "length": 1, "unknown": -1, "missing": 0}),
    (graph_head([(LOOKUP, "f", "y", ROWS)], [3]), FITTED | {"pooling": "none", "unknown": "skip"}),
    (graph_head(SUMMED[0], ["steps"], SUMMED[1]), {"pooling": "none", "unknown": "skip"}),
]


@pytest.mark.parametrize("keys", [TEXTS, INTEGERS])
@pytest.mark.parametrize(("head", "rules"), RULES)
def test_keys_give_what_a_vocabulary_gives(keys, head, rules):
    keyed = model_of(keyed_table(keys, VALUES, fallback=0, capacity=50), head, **rules)
    known = model_of(cpu_tbe.Table.from_float("t", rows_of(VALUES), "fp32"), head, keys, **rules)
    rng, pool, outputs = random.Random(0), [*keys, *keys, 41, " 41 ", "41|41", 5, None, 1.5], known.outputs
    bags = [[rng.choice(pool) for _ in range(rng.choice([0, 1, 1, 2, 4]))] for _ in range(200)]
    columns = {"f": bags, "plain": [1] * 200} | (
        {"w": [[2.0] * len(bag) for bag in bags]} if "weights" in rules else {}
    )
    ours, theirs = (
        model.run(model.encode(columns, None, [*outputs], keep_faults=True), [*outputs], not head, keep_faults=True)
        for model in (keyed, known)
    )
    faulty = [fault.row for fault in theirs.faults]
    assert [fault.row for fault in ours.faults] == faulty and 0 < len(faulty) < 190
    for name, expected in (theirs.outputs | theirs.embeddings).items():
        found = (ours.outputs | ours.embeddings)[name]
        np.testing.assert_array_equal(np.delete(found, faulty, 0), np.delete(expected, faulty, 0))
    assert keyed.unknown_values == known.unknown_values == ours.unknown_keys
    assert keyed.describe() == known.describe()


def test_keys_are_looked_up_when_the_batch_runs():
    model = model_of(keyed_table(["a", "b"], evict="oldest"), MLP)
    early, late = (model.encode({"f": pa.array([key]), "plain": [0]}, None, ["score"]) for key in "ac")
    model.update({"t": by_key(["c"], [30])})
    assert model.run(late, ["score"]).outputs["score"].tolist() == [66]
    with pytest.raises(cpu_tbe.BadId, match="column 'f', row 0: key 'a' is not in table 't', and the config gives no"):
        model.run(early, ["score"])
    with pytest.raises(cpu_tbe.BadId, match="context column 'f': key 'xxx"):
        model.predict({"plain": [0, 1]}, {"f": "x" * 100_000})
    assert model.predict({"plain": [0, 1]}, {"f": "b"}).tolist() == [10, 12]


@pytest.mark.parametrize("embeddings", [False, True])
@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_write_beside_the_keys_lookup_makes_it_read_again(monkeypatch, embeddings, moment):
    """Neither the error of the first try nor its row, which by then is another key's, is believed."""
    model = model_of(keyed_table(["a", "b"], evict="oldest"), MLP)
    with_rows, key, writes = model.encoder.with_rows, "c" if moment == "before" else "a", []
    writes += [by_key(["c"], [30])] if moment == "before" else [by_key(["c"], [99]), by_key(["a"], [30])]

    def overtaken(*arguments):
        try:
            return with_rows(*arguments)
        finally:
            while writes:
                model.update({"t": writes.pop(0)})

    monkeypatch.setattr(model.encoder, "with_rows", overtaken)
    result = model.run(model.encode({"f": [key], "plain": [0]}, None, ["score"]), ["score"], embeddings)
    assert (result.outputs["score"].tolist(), result.revision) == ([66], model.revision)


def test_a_tensor_of_ids_holds_int64_keys():
    batch = Batch(2, (1,), (), np.array([-1, 41, 6]), np.array([0, 2, 3]), np.empty(0, "f4"), np.empty((2, 0), "f4"))
    model = model_of(keyed_table(INTEGERS, VALUES, fallback=0), unknown=0)
    assert model.run(batch, embeddings=True).embeddings["f"][:, 0].tolist() == [1010, 1]
    with pytest.raises(cpu_tbe.InvalidInput, match="takes text keys"):
        model_of(keyed_table(TEXTS)).run(batch, embeddings=True)
    with pytest.raises(cpu_tbe.BadId, match="does not fit a signed 64-bit integer"):
        model.lookup({"f": [2**63]})
    with pytest.raises(cpu_tbe.InvalidInput, match="rows change hands; update it with keys"):
        model.rows_for("f", [41])


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        ({"table": "t"}, 'is keyed, so it needs ids = "key"'),
        ({"table": "p", "ids": "key"}, "needs a keyed table"),
        ({"table": "t", "ids": "key", "unknown": 1}, "row 1 of table 't' stands in for .* but is not reserved"),
        ({"table": "t", "ids": "key", "rows": 2}, "only a range"),
        ({"table": "t", "ids": "key", "first_row": 1}, "only a range"),
    ],
)
def test_a_feature_must_fit_its_table(feature, message):
    tables = [keyed_table(TEXTS), cpu_tbe.Table.from_float("p", rows_of([1]))]
    with pytest.raises(cpu_tbe.ConfigError, match=message):
        cpu_tbe.Model(tables, Definition(InputConfig(features={"f": FeatureConfig(**feature)})), 1)


def imported(nodes, tables, tensors=None, **feature):
    config = FeatureConfig(table="t", ids="key", pooling="none", length=1, **feature)
    return cpu_tbe.Model(
        tables, Definition(InputConfig(features={"f": config}), head=graph_head(nodes, (), tensors)), 1
    )


def test_a_graph_may_mask_padding_and_shift_past_it():
    nodes = [
        ("Equal", "f none", "pad"),
        ("Add", "f one", "row"),
        ("Where", "pad zero row", "id"),
        (LOOKUP, "id", "y", ROWS),
    ]
    table = keyed_table([None, "a"], [5, 6], capacity=3, fallback=0)
    model = imported(nodes, [table], {"none": -1, "one": 1, "zero": 0}, first_row=1, padding=-1, pad="left")
    model.update({"t": by_key(["b"], [7])})
    assert model.predict({"f": [["b"], [], ["a"]]})[:, 0].tolist() == [7, 5, 6]
    assert model.lookup({"f": ["b", "a"]})["f"][:, 0].tolist() == [7, 6]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([("Add", "f two", "id")], "at that row plus 2"),
        ([("Mod", "f two", "id")], "computes 'mod'"),
        ([("Min", "f two", "id")], "computes 'min' of that id and 2"),
        ([("Equal", "f two", "is"), ("Where", "is zero f", "id")], "computes 'equal' of that id and 2"),
        ([("Equal", "f zero", "is"), ("Where", "is two f", "id")], "at row 2, which is not reserved"),
        (  # float32 would give two keys one row
            [
                ("Add", "f big", "a"),
                ("Cast", "a", "x", {"to": 1}),
                ("Cast", "x", "m", {"to": 7}),
                ("Sub", "m big", "id"),
            ],
            "uses that id as a number",
        ),
    ],
)
def test_a_graph_that_would_tell_keys_apart_by_row_is_refused(nodes, message):
    table = keyed_table([None, "a", "b"], capacity=9, fallback=0)
    with pytest.raises(cpu_tbe.ConfigError, match=message):
        imported([*nodes, (LOOKUP, "id", "y", ROWS)], [table], {"two": 2, "zero": 0, "big": 2**24}, unknown=0)


WIDE_AND_DEEP = [(LOOKUP, "f", "deep", ROWS), (LOOKUP, "f", "wide", ROWS | {"table": "w"}), ("Add", "deep wide", "y")]


def wide_and_deep(wide_keys="ab", wide=(10, 20), deep=(1, 2)):
    tables = [
        keyed_table(list(keys), values, name, evict="oldest")
        for name, keys, values in (("t", "ab", deep), ("w", wide_keys, wide))
    ]
    return imported(WIDE_AND_DEEP, tables)


def test_tables_that_one_key_reads_change_their_keys_together():
    model = wide_and_deep()
    for lopsided in ({"t": by_key(["c"], [3])}, {"t": by_key(["a", "c"], [1, 3]), "w": by_key(["c", "a"], [3, 1])}):
        with pytest.raises(cpu_tbe.InvalidInput, match="must write the same keys to both"):
            model.update(lopsided)
    model.update({"t": by_key(["c"], [3]), "w": by_key(["c"], [30])})
    assert pickle.loads(pickle.dumps(model)).predict({"f": ["b", "c"]})[:, 0].tolist() == [22, 33]
    with pytest.raises(cpu_tbe.ConfigError, match="need the same keys in the same rows"):
        wide_and_deep("ba")
    with pytest.raises(cpu_tbe.ConfigError, match="reads table 'w' with that id too"):
        imported(WIDE_AND_DEEP, [keyed_table(["a"]), cpu_tbe.Table.from_float("w", rows_of([1]))])


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize("keys", [TEXTS, INTEGERS])
def test_a_snapshot_keeps_keys_and_their_order_and_no_spare_row(tmp_path, keys, verify):
    def build():
        model = model_of(keyed_table(keys, VALUES, capacity=10**8, evict="oldest", fallback=0), unknown=0)
        model.update({"t": by_key([keys[1]], [7], [keys[2], keys[4]])})
        return model

    for name in "12":
        build().save(tmp_path / name)
    assert sum(path.stat().st_size for path in (tmp_path / "1").iterdir()) < 4000
    model = cpu_tbe.Model.load(tmp_path / "1", verify=verify, threads=1)
    assert model.manifest.digest == cpu_tbe.Model.load(tmp_path / "2").manifest.digest  # the seeds differed
    assert model.manifest.format_version == 2 and eviction_order(model.tbe.tables["t"]) == [keys[0], keys[3], keys[1]]
    model.update({"t": by_key(range(100, 3100), range(3000))})
    assert model.lookup({"f": [keys[1], keys[2], 3099], "plain": [0] * 3})["f"][:, 0].tolist() == [7, 1, 2999]
    assert model.lookup({"plain": [0, 1]})["plain"][:, 0].tolist() == [3, 4]  # which follows those rows in the file
    assert contents(cpu_tbe.Model.load(tmp_path / "1").tbe.tables["t"]) == {keys[0]: 1, keys[1]: 7, keys[3]: 1000}


def test_an_empty_table_is_saved_and_its_capacity_raised(tmp_path):
    model = cpu_tbe.Model.from_tbe(cpu_tbe.TBE([keyed_table([], capacity=1, key_type="text")], threads=1))
    model.save(tmp_path / "1", capacity={"t": 2})
    for verify in (False, True):
        (loaded := cpu_tbe.Model.load(tmp_path / "1", verify=verify)).update({"t": by_key(["a", "b"], [1, 2])})
        assert loaded.lookup({"t": [["a", "b"]]})["t"][0, 0] == 3
    with pytest.raises(cpu_tbe.InvalidInput, match="its new capacity must be a whole number from 2"):
        loaded.save(tmp_path / "2", capacity={"t": 1})


def test_damaged_keys_are_refused_even_where_rows_are_only_mapped(tmp_path):
    model_of(keyed_table(TEXTS)).save(tmp_path / "1")
    file = tmp_path / "1" / "keys.safetensors"
    file.write_bytes(file.read_bytes().replace(b"<unk>", b"<UNK>"))
    with pytest.raises(cpu_tbe.SnapshotError, match=r"keys\.safetensors is damaged"):
        cpu_tbe.Model.load(tmp_path / "1")


def test_a_vocabularys_digest_is_the_one_that_was_stored():
    """As release 0.1.0 computed it."""
    hashes = np.array([xxhash.xxh64_intdigest(text.encode()) for text in TEXTS], np.uint64)
    assert Vocabulary.of(TEXTS).digest(4) == xxhash.xxh3_64_hexdigest(hashes[:4].data)
    assert Vocabulary.of(TEXTS).digest(np.array([1, 4])) == xxhash.xxh3_64_hexdigest(hashes[[1, 4]].data)
