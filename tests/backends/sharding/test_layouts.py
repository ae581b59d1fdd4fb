"""Planning, the stored format, the weights spec and the command."""

import json
import shutil
import subprocess
import sys
import tracemalloc

import msgspec
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

import cpu_tbe
from cpu_tbe import TBE, Model, Table
from cpu_tbe.backends.sharding.errors import DoesNotFit
from cpu_tbe.backends.sharding.planner import plan_layout
from cpu_tbe.formats import BY_NAME
from cpu_tbe.live.diffing import write_diff
from cpu_tbe.model.reshard import reshard
from cpu_tbe.snapshot.manifest import encode_manifest, read_manifest
from cpu_tbe.snapshot.shard_layout import Piece, ShardLayout, Split
from cpu_tbe.snapshot.table_record import TableRecord
from tests.backends.sharding.models import WAYS, files, random_update, split


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "cpu_tbe", *map(str, arguments)], capture_output=True, text=True)


def int8(**shapes):
    return {name: TableRecord(format="int8", rows=rows, dim=dim) for name, (rows, dim) in shapes.items()}


@pytest.mark.parametrize("by", WAYS)
def test_merging_and_resharding_give_the_same_files(folders, by, tmp_path):
    reshard(folders[by], tmp_path / "merged", None)
    assert files(tmp_path / "merged") == files(folders["whole"])
    assert files(split(folders[by], tmp_path / "a", "column", 4)) == files(
        split(folders["whole"], tmp_path / "b", "column", 4)
    )


def test_a_column_piece_is_the_header_and_its_own_bytes(folders):
    whole = load_file(folders["whole"] / "weights.safetensors")["tables/int4"]
    for shard in range(3):  # 11 codes are 6 bytes
        piece = load_file(folders["column"] / f"shard-{shard}.safetensors")[f"shards/{shard}/int4"]
        np.testing.assert_array_equal(piece, whole[:, [0, 1, 2, 3, 4 + 2 * shard, 5 + 2 * shard]])


SHAPES = st.builds(
    TableRecord, format=st.sampled_from(list(BY_NAME)), rows=st.integers(0, 60), dim=st.sampled_from([1, 3, 7, 64, 130])
).filter(lambda table: BY_NAME[table.format].suits(table.dim))


@given(st.lists(SHAPES, min_size=1, max_size=6), st.integers(1, 9), st.sampled_from(WAYS))
def test_every_value_is_on_exactly_one_shard(shapes, shards, by):
    tables = {str(number): shape for number, shape in enumerate(shapes)}
    for name, planned in plan_layout(tables, shards, by).tables.items():
        covered = np.zeros((tables[name].rows, tables[name].dim), int)
        for piece in planned.pieces:
            covered[np.ix_(piece.rows, piece.columns)] += 1
            assert piece.offsets[1] * BY_NAME[tables[name].format].bits % 8 == 0
        assert (covered == 1).all()
        assert len({piece.shard for piece in planned.pieces} & set(range(shards))) == len(planned.pieces)


def test_block_sizes():
    def sizes(by, shards, rows, dim):
        return [piece.sizes for piece in plan_layout(int8(t=(rows, dim)), shards, by).tables["t"].pieces]

    assert sizes("row", 4, 5, 8) == [(2, 8), (2, 8), (1, 8), (0, 8)]
    assert sizes("column", 4, 5, 64) == [(5, 16)] * 4
    assert sizes("column", 3, 5, 8) == [(5, 3), (5, 3), (5, 2)]
    assert sizes("column", 4, 5, 2) == [(5, 1)] * 2


def test_auto_splits_only_what_it_must():
    tables = int8(wide=(10**6, 128), narrow=(10**7, 12), **{f"small{n}": (1000, 16) for n in range(8)})
    layout = plan_layout(tables, 4)
    kinds = [planned.type for planned in layout.tables.values()]
    assert kinds == ["column_wise", "row_wise", *["table_wise"] * 8]
    assert layout.loads(tables) == [36 * 10**6 + 40 * 10**6 + 2 * 20_000] * 4
    tight = plan_layout(tables, 4, limit=74 * 10**6)  # no room for the copies of the headers
    assert (tight.tables["wide"].type, max(tight.loads(tables))) == ("row_wise", 73_040_000)
    assert plan_layout(tables, None, limit=50 * 10**6).shards == 6
    with pytest.raises(DoesNotFit, match="160,000,000 of table 'narrow'"):
        plan_layout(tables, None, "table", 10**8)
    with pytest.raises(DoesNotFit, match="4 shards of 70,000,000"):
        plan_layout(tables, 4, limit=70 * 10**6)


@pytest.mark.parametrize(
    ("kind", "pieces", "message"),
    [
        ("row_wise", [(0, 0, 0, 8, 11), (1, 9, 0, 14, 11)], r"a gap: rows \[8, 9\)"),
        ("row_wise", [(0, 0, 0, 8, 11), (1, 8, 0, 8, 11)], r"a gap: rows \[16, 23\)"),
        ("row_wise", [(0, 0, 0, 8, 11), (1, 7, 0, 16, 11)], "an overlap: its piece on shard 1"),
        ("row_wise", [(0, 0, 0, 8, 11), (3, 8, 0, 15, 11)], "shard 3 is missing"),
        ("row_wise", [(0, 0, 0, 8, 11), (0, 8, 0, 15, 11)], "two pieces on shard 0"),
        ("row_wise", [(0, 0, 0, 23, 10)], "exactly its 11 columns"),
        ("row_wise", [(0, 0, 0, 24, 11)], "have 24 rows"),
        ("column_wise", [(0, 0, 0, 23, 4), (1, 0, 6, 23, 5)], r"a gap: columns \[4, 6\)"),
        ("column_wise", [(0, 0, 0, 23, 3), (1, 0, 3, 23, 8)], "inside a byte"),
        ("table_wise", [], "0 pieces"),
        ("row_wise", [(0, 0, 0, 9, 11), (1, 9, 0, 14, 11)], "shard 0 has the shape"),
        (None, None, "on no shard"),
    ],
)
def test_a_broken_layout_is_refused_by_name(folders, tmp_path, kind, pieces, message):
    folder = shutil.copytree(folders["row"], tmp_path / "m")
    manifest = read_manifest(folder)
    tables = {name: planned for name, planned in manifest.sharding.tables.items() if name != "int4"}
    if kind:
        tables["int4"] = Split(type=kind, pieces=[Piece(shard=p[0], offsets=p[1:3], sizes=p[3:]) for p in pieces])
    broken = msgspec.structs.replace(manifest, sharding=ShardLayout(shards=3, tables=tables))
    (folder / "manifest.json").write_bytes(encode_manifest(broken))
    with pytest.raises(cpu_tbe.SnapshotError, match=message) as caught:
        Model.load(folder)
    assert "table 'int4'" in str(caught.value)


def test_a_missing_or_damaged_shard_is_refused_by_name(folders, tmp_path):
    folder = shutil.copytree(folders["row"], tmp_path / "m")
    content = bytearray((folder / "shard-1.safetensors").read_bytes())
    content[-1] ^= 1
    (folder / "shard-1.safetensors").write_bytes(content)
    with pytest.raises(cpu_tbe.SnapshotError, match=r"shard-1\.safetensors is damaged"):
        reshard(folder, tmp_path / "merged", None)
    assert not (tmp_path / "merged").exists()
    (folder / "shard-1.safetensors").unlink()
    for read in (Model.load, cpu_tbe.weights_spec):
        with pytest.raises(cpu_tbe.SnapshotError, match=r"incomplete: shard-1\.safetensors"):
            read(folder)


def test_splitting_streams_and_loading_reads_no_table(tmp_path):
    Model.from_tbe(TBE([Table.from_packed("t", np.zeros((1 << 20, 68), np.uint8), 64)])).save(tmp_path / "m")
    layout, held = plan_layout(read_manifest(tmp_path / "m").tables, 2, "column"), []
    tracemalloc.start()
    reshard(tmp_path / "m", tmp_path / "s", layout, lambda _: held.append(tracemalloc.get_traced_memory()[0]))
    tracemalloc.stop()
    assert max(held) < 8 << 20
    model = Model.load(tmp_path / "s", verify=False)
    mapped = [m.rss for m in psutil.Process().memory_maps() if str(tmp_path / "s" / "shard-") in m.path]
    assert len(mapped) == 2
    assert max(mapped) <= 4 << 20  # the header, on a huge page at worst
    assert model.tbe.tables["t"].nbytes == 68 << 20


def test_the_spec_of_an_unsharded_model(folders):
    spec = cpu_tbe.weights_spec(Model.from_tbe(TBE([Table.from_float("t", np.ones((11, 64)), "int4")])), "m")
    assert {key: tuple(vars(entry).values()) for key, entry in spec.items()} == {
        "m.tbes.0.0.t.weight": ("m.embedding_bags.t.weight", [0, 0], [11, 64], "table_wise"),
        "m.tbes.0.0.t.weight_qscale": ("m.embedding_bags.t.weight_qscale", [0, 0], [11, 2], "table_wise"),
        "m.tbes.0.0.t.weight_qbias": ("m.embedding_bags.t.weight_qbias", [0, 0], [11, 2], "table_wise"),
    }
    for folder in folders["whole"], folders["auto"]:
        assert cpu_tbe.weights_spec(folder) == cpu_tbe.weights_spec(Model.load(folder, threads=1))
    assert not [key for key in cpu_tbe.weights_spec(folders["whole"]) if "fp16.weight_q" in key]


@pytest.mark.parametrize("by", ["row", "column"])
def test_a_delta_between_sharded_snapshots(folders, by, tmp_path):
    for name in by, "whole":
        model = Model.load(folders[name], threads=1)
        model.update(random_update(model.tbe, np.random.default_rng(4)))
        model.save(tmp_path / name)
        assert write_diff(folders[name], tmp_path / name, tmp_path / f"{name}.delta", any_base=True).rows["large"]
    assert (tmp_path / f"{by}.delta").read_bytes() == (tmp_path / "whole.delta").read_bytes()


def test_the_ssd_tier_is_refused(folders):
    with pytest.raises(cpu_tbe.InvalidInput, match="is sharded"):
        Model.load(folders["table"], storage={"large": cpu_tbe.SSD(cache_sets=4, ways=2)})


@pytest.mark.slow
def test_the_commands(folders, tmp_path):
    done = command("shard", folders["whole"], tmp_path / "s", "--max-shard-bytes", "9kB", "--by", "row")
    assert "in 3 shards" in done.stdout, done.stderr
    assert files(tmp_path / "s") == files(folders["row"])
    spec = json.loads(command("inspect", tmp_path / "s", "--weights-spec").stdout)
    assert [entry for key, entry in spec.items() if key.endswith(".large.weight")][2] == {
        "fqn": "ebc.embedding_bags.large.weight",
        "shard_offsets": [600, 0],
        "shard_sizes": [300, 11],
        "sharding_type": "row_wise",
    }
    assert command("shard", tmp_path / "s", tmp_path / "merged", "--shards", 1).returncode == 0
    assert files(tmp_path / "merged") == files(folders["whole"])
    for flags, message in ([], "--shards"), (["--shards", 0], "from 1 to 1,024"), (["--shards", 2], "already exists"):
        refused = command("shard", folders["whole"], tmp_path / "s", *flags)
        assert (refused.returncode, message in refused.stderr, "Traceback" in refused.stderr) == (1, True, False)
