import itertools

import numpy as np
import pytest

from cpu_tbe import TBE, Feature, Table
from cpu_tbe.bench.cases import make_table
from cpu_tbe.codegen.jit import compile_kernel
from cpu_tbe.codegen.target import current_target
from cpu_tbe.kernels import driver
from cpu_tbe.system.cgroups import usable_cpus
from tests.reference import FORMATS, random_bags


def bits(array):
    return array.view(np.uint32)


@pytest.mark.parametrize("format", FORMATS)
def test_no_choice_changes_a_bit(format):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((50, 259))
    values[:5] = -0.0
    tbe = TBE([Table.from_float("t", values, format)], [Feature("s", "t"), Feature("m", "t", "mean")])
    tbe.plan.tuner.notice = lambda *_: None
    for ids, offsets in (random_bags(rng, [50, 50], [300, 300]), (rng.integers(-1, 50, 600), np.arange(601))):
        expected = bits(tbe.lookup(ids, offsets, np.ones(len(ids))))
        for *choice, workers in itertools.product((0, 1), (0, 5, driver.MAX_AHEAD), (0, 1), (1, 2)):
            tbe.plan.descriptors[:, [driver.STREAMS, driver.AHEAD, driver.EXPECT_ONE_ID]] = choice
            tbe.plan.tuner.workers = lambda *_, workers=workers: workers
            np.testing.assert_array_equal(bits(tbe.lookup(ids, offsets)), expected)


@pytest.mark.parametrize("format", ["fp16", "int8"])
def test_a_column_depends_on_neither_its_neighbours_nor_its_batch(format):
    rng = np.random.default_rng(0)
    wide = Table.from_float("wide", rng.standard_normal((50, 259)), format)
    narrow = Table.from_packed("narrow", wide.packed()[:, : {"fp16": 6, "int8": 7}[format]], 3, format)
    ids, offsets = random_bags(rng, [50], [30], longest=40)
    whole = TBE([wide]).lookup(ids, offsets)
    np.testing.assert_array_equal(bits(TBE([narrow]).lookup(ids, offsets)), bits(whole[:, :3].copy()))
    np.testing.assert_array_equal(bits(TBE([wide]).lookup(ids[: offsets[1]], offsets[:2])), bits(whole[:1]))


def test_one_id_traffic_gets_its_kernel_without_a_compile_and_the_guard_holds():
    tbe = TBE([Table.from_float("t", np.arange(9)[:, None] * np.ones(4))])
    compiled = compile_kernel.cache_info().misses
    assert "general, as no call has been observed" in tbe.explain()
    for _ in range(8):
        tbe.lookup([1, 2, 3], [0, 1, 2, 3])
    assert "one-id, as 100% of recent calls" in tbe.explain()
    assert tbe.lookup([1, 2, 3], [0, 2, 2, 3])[:, 0].tolist() == [3, 0, 3]  # as many ids as bags, but not one each
    assert "fallen back to the general kernel 1 times" in tbe.explain()
    for _ in range(1000):
        tbe.lookup([1, 2, 3], [0, 3])
    assert "general, as bags average" in tbe.explain()
    assert compile_kernel.cache_info().misses == compiled


def test_prefetching_follows_the_working_set_not_the_table():
    rng = np.random.default_rng(0)
    tbe = TBE([make_table("t", 500_000, 64, "int8", rng)], threads=2)
    assert "streaming" in tbe.explain()
    ahead = 108 if current_target().name == "avx512" else 62
    for limit, choice in ((200, "cached, prefetched 46 ahead"), (500_000, f"streaming, prefetched {ahead} ahead")):
        for _ in range(600):
            tbe.lookup(rng.integers(0, limit, 1000), [0, 1000])
        assert choice in tbe.explain()
    assert "serial" in tbe.explain()
    for _ in range(64):
        tbe.lookup(rng.integers(0, 500_000, 50_000), np.arange(0, 50_001, 10))
    assert "parallel, on 2 of 2 threads" in tbe.explain()


def test_one_table_is_cut_into_even_chunks_for_all_workers():
    plan = TBE([Table.from_float("t", np.ones((9, 64)))]).plan
    offsets = np.concatenate([np.arange(0, 1000), np.arange(1000, 3001, 20)])  # short bags, then long ones
    cuts = driver._cut(plan.descriptors, plan.side_by_side([0]), np.array([0, len(offsets) - 1]), offsets, 2)
    costs = np.diff(offsets[cuts]) * (68 + 64) + np.diff(cuts) * 256
    assert (cuts[0], cuts[-1], len(costs)) == (0, len(offsets) - 1, 16)
    assert costs[:-1].max() < 1.1 * costs[:-1].min()


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        (
            "4:cpu,cpuacct:/gone",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ("0::/", {"cpu.max": "1600000 100000"}, 8),
    ],
)
def test_cpu_quotas(tmp_path, monkeypatch, membership, files, cpus):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, text in ({f"sys/fs/cgroup/{n}": t for n, t in files.items()} | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cpus(tmp_path) == cpus
