"""What keys cost: lookups, memory, start-up, durable inserts, and eviction."""

import contextlib
import itertools
import time
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from cpu_tbe import TBE, Model, Table
from cpu_tbe.bench import CannotMeasure, WrongResult
from cpu_tbe.bench.cases import make_ids, make_table, pooled_in_float64
from cpu_tbe.bench.lab import Lab
from cpu_tbe.bench.memory import proportional_megabytes
from cpu_tbe.bench.options import Folder, Run
from cpu_tbe.bench.report import Report
from cpu_tbe.bench.timing import Contender, in_turns, race, require_close, seconds_of
from cpu_tbe.embedding.codec import RowCodec
from cpu_tbe.embedding.key_map import KeyMap
from cpu_tbe.embedding.keys import KEY_TYPES, Keys, KeyType
from cpu_tbe.embedding.stored_keys import StoredKeys
from cpu_tbe.inputs.vocabulary import Vocabulary
from cpu_tbe.live.interface import LiveSettings
from cpu_tbe.live.writer import open_live
from cpu_tbe.model.definition import Definition
from cpu_tbe.snapshot.config import FeatureConfig, InputConfig
from cpu_tbe.snapshot.folder import read_verified
from cpu_tbe.snapshot.manifest import read_manifest
from cpu_tbe.system.arrays import Ints
from cpu_tbe.system.huge_pages import memory_use

_DIM, _IDS_PER_LOOKUP, _ROWS_PER_UPDATE = 64, 10_240, 10_000
_TEXT_LENGTHS = 12, 28  # shortest and longest
_STARTS, _WORKERS, _TURNOVERS = 5, 2, 10
_SPREAD = 0x9E3779B97F4A7C15 - 2**64  # odd, so distinct numbers give distinct keys


def _keys(key_type: KeyType, numbers: Ints) -> Keys:
    """Distinct for distinct numbers, and in no order. A text is letters that spell its number, and then more."""
    if key_type == "int64":
        return Keys(numbers * _SPREAD)
    shortest, longest = _TEXT_LENGTHS
    lengths = shortest + (numbers * _SPREAD >> 40) % (longest - shortest + 1)
    ends = lengths.cumsum()
    text = np.full(ends[-1:].sum(), ord("x"), np.uint8)
    for place in range(8):
        text[ends - lengths + place] = ord("a") + (numbers >> 4 * place & 15)
    return Keys(ends, text)


def _keyed(plain: Table, keys: Keys, capacity: int | None = None) -> Table:
    """Evicting, as that takes the most memory."""
    stored = StoredKeys.of(plain.name, len(keys), np.arange(len(keys)), capacity, "oldest")
    stored = replace(stored, settings=replace(stored.settings, type=keys.type), keys=keys)
    return Table(plain.codec, plain.data, KeyMap.of(plain.name, stored))


def _map_bytes(table: Table) -> int:
    if table.key_map is None or (use := memory_use([table.key_map.memory])) is None:
        raise CannotMeasure("this benchmark needs Linux")
    return use.resident_bytes + table.key_map.queue_bytes


def _managed_collisions(plain: Table, keys: Ints, offsets: Ints) -> Contender:
    """TorchRec's map in evaluation mode, and then FBGEMM's bare operator. Its last row is for unknown ids."""
    import torch
    from torchrec import JaggedTensor
    from torchrec.modules.mc_modules import LRU_EvictionPolicy, MCHManagedCollisionModule

    from cpu_tbe.bench import fbgemm

    module = MCHManagedCollisionModule(len(keys) + 1, torch.device("cpu"), LRU_EvictionPolicy(), 1)
    order = keys.argsort()
    module._mch_sorted_raw_ids[:-1], module._mch_remapped_ids_mapping[:-1] = fbgemm.as_tensors(keys[order], order)
    pool = fbgemm.bare_operator(fbgemm.on_huge_pages(fbgemm.inference_module([plain])))
    bounds, lengths = fbgemm.as_tensors(offsets, np.diff(offsets))

    def call(wanted: Any) -> Any:
        with torch.inference_mode():
            return pool(
                module.remap({"t": JaggedTensor(wanted, lengths=lengths, offsets=bounds)})["t"].values(), bounds
            )

    return Contender(call, lambda rows: fbgemm.as_tensors(keys[rows]))


def _lookups(report: Report, plain: Table, keyed: Table, keys: Ints, bag: int, distribution: str, run: Run) -> None:
    rng, by_row, by_key = run.rng(), *(TBE([table], threads=run.threads) for table in (plain, keyed))
    offsets = np.arange(0, _IDS_PER_LOOKUP + 1, bag)
    contenders = {
        "the lookup by key": Contender(by_key.lookup, lambda rows: (keys[rows], offsets)),
        "the lookup by row": Contender(by_row.lookup, lambda rows: (rows, offsets)),
    }
    if run.with_peer("torch", "fbgemm_gpu", "torchrec"):
        contenders["TorchRec"] = _managed_collisions(plain, keys, offsets)
    make = partial(make_ids, len(keys), distribution, _IDS_PER_LOOKUP, rng)
    answer = partial(pooled_in_float64, [plain])
    timings = race(contenders, lambda: [make()], run.seconds, lambda rows: answer(rows, offsets)[0], 1e-3)
    ours, numbered, *peer = (_IDS_PER_LOOKUP / timing.p50 / 1e6 for timing in timings.values())
    work = f"lookup by {distribution} int64 keys, bags of {bag}, million ids/s"
    report.compare(work, ours, numbered, "by row number", ">= 0.8" if distribution == "zipf" else ">= 0.6")
    if peer:
        report.compare(work, ours, peer[0], "TorchRec's MCH, then FBGEMM", ">= 5")


def _without_keys(report: Report, keyed: Table, run: Run) -> None:
    plain = make_table("plain", 2048, _DIM, "int8", rng := run.rng())
    beside, alone = (Contender(Model.from_tbe(TBE(tables, threads=1)).lookup) for tables in ([plain, keyed], [plain]))
    timings = race({"beside": beside, "alone": alone}, lambda: [{"plain": rng.integers(0, 2048, 1)}], run.seconds)
    rates = 1 / timings["beside"].p50, 1 / timings["alone"].p50
    report.compare("a plain feature beside a keyed one, calls/s", *rates, "in a model without keys", ">= 0.95")


def _started(snapshot: Path, workers: int = 1) -> tuple[float, float]:
    """The seconds until a server is ready, and its megabytes."""
    with Lab() as lab:
        server = lab.serve(snapshot, "--workers", workers)
        return server.start_seconds, proportional_megabytes(server.process.pid)


def _read_seconds(snapshot: Path) -> float:
    began = time.perf_counter()
    files = [read_verified(snapshot / name, record) for name, record in read_manifest(snapshot).files.items()]
    seconds = time.perf_counter() - began
    del files  # freeing them is no part of it
    return seconds


def _serving_texts(report: Report, plain: Table, kind: str, lab: Lab) -> None:
    """Texts as keys or as a vocabulary, beside a model like it of one row."""
    keys, tiny = _keys("text", np.arange(plain.rows)), Table(plain.codec, plain.data[:1])
    inputs = InputConfig(features={"t": FeatureConfig(table="t", ids="vocab")})

    def saved(name: str, table: Table, held: Keys) -> Path:
        if kind == "keys":
            return lab.save(name, [_keyed(table, held)])
        definition = Definition(inputs, {"t": Vocabulary(held.tensors)})
        return lab.save(name, Model([Table(table.codec, table.data)], definition, 1))

    full, empty = saved(kind, plain, keys), saved(f"{kind}-empty", tiny, keys.take(np.arange(1)))
    starts = in_turns({path: partial(_started, path) for path in (full, empty)}, _STARTS, np.min)
    limit = 2 * min(_read_seconds(full) for _ in range(_STARTS)) + starts[empty][0]
    against = "two reads and checks, and an empty start"
    report.compare(f"start to ready with text {kind}, s", starts[full][0], limit, against, "<= 1")
    added = _started(full, _WORKERS)[1] - _started(empty, _WORKERS)[1]
    work, allowed = f"what text {kind} add to {_WORKERS} workers, MB", plain.nbytes + keys.words[-1] + 24 * len(keys)
    report.compare(work, added, allowed / 1e6, "the rows, the text, and 24 bytes a key", "<= 1")


def _half_full(plain: Table, name: str, key_type: KeyType) -> Table:
    rows = Table(RowCodec(name, _DIM, "int8"), plain.data)
    return _keyed(rows, _keys(key_type, np.arange(plain.rows // 2)), plain.rows)


def _inserts(report: Report, plain: Table, lab: Lab, run: Run) -> None:
    """The means, so that they count each rebuilding of an index. The tables go from half full to three quarters."""
    rng, batch = run.rng(), min(_ROWS_PER_UPDATE, plain.rows // 100)
    tables = [Table(plain.codec, plain.data), *(_half_full(plain, key_type, key_type) for key_type in KEY_TYPES)]
    settings = LiveSettings("m", lab.save("inserts", tables), threads=1, log_bytes=1 << 40)
    values, seconds = rng.standard_normal((batch, _DIM), np.float32), defaultdict[str, float](float)
    firsts = range(plain.rows // 2, plain.rows * 3 // 4, batch)
    with contextlib.closing(open_live(settings)) as live:
        for first in firsts:
            updates: dict[str, Any] = {"t": (rng.integers(0, plain.rows, batch), values)}
            updates |= {
                kind: {"keys": _keys(kind, np.arange(first, first + batch)), "rows": values} for kind in KEY_TYPES
            }
            for name, update in updates.items():
                seconds[name] += seconds_of(live.update, {name: update})
        for kind in KEY_TYPES:
            found = live.current().model.lookup({kind: updates[kind]["keys"].tolist()})[kind]
            require_close(f"the insert of {kind} keys", found, Table.from_float("t", values).to_float(), 1e-5)
    for kind in KEY_TYPES:
        rates = batch * len(firsts) / seconds[kind], batch * len(firsts) / seconds["t"]
        report.compare(f"durable inserts of {kind} keys, rows/s", *rates, "overwrites by row number", ">= 0.5")


def _eviction(report: Report, capacity: int, key_type: KeyType, run: Run) -> None:
    """Two tables that start full take turns: one on its first turnover, and one that has had all but its last."""
    rng, batch = run.rng(), min(_ROWS_PER_UPDATE, capacity // 10)
    fresh, worn = (
        TBE([_keyed(make_table("t", capacity, _DIM, "int8", rng), _keys(key_type, np.arange(capacity)))], threads=1)
        for _ in range(2)
    )
    values = rng.standard_normal((batch, _DIM), np.float32)

    def insert(tbe: TBE) -> tuple[float, float]:
        """Also returns the seconds to find as many of its keys."""
        first, key_map = capacity + batch * tbe.revision, tbe.tables["t"].key_map
        assert key_map
        keys = _keys(key_type, np.arange(first, first + batch))
        held = _keys(key_type, first - rng.integers(1, capacity - batch, batch))
        began = time.perf_counter()
        tbe.update({"t": {"keys": keys, "rows": values}})
        between, rows = time.perf_counter(), key_map.find(held)
        ended = time.perf_counter()
        if rows.min() < 0 or key_map.count != capacity:
            raise WrongResult("a key that is not among the oldest was evicted")
        return between - began, ended - between

    updates = capacity // batch
    for _ in range((_TURNOVERS - 1) * updates):
        insert(worn)
    (first_write, first_find), (last_write, last_find) = np.array(
        [(insert(fresh), insert(worn)) for _ in range(updates)]
    ).sum(axis=0)
    after, count = f"{key_type} keys after {_TURNOVERS} turnovers", updates * batch
    report.compare(f"{after}: inserts/s", count / last_write, count / first_write, "in the first", ">= 0.8")
    report.compare(f"{after}: finds/s", count / last_find, count / first_find, "in the first", ">= 0.8")
    sizes = _map_bytes(worn.tables["t"]) / 1e6, _map_bytes(fresh.tables["t"]) / 1e6
    report.compare(f"{after}: the map, MB", *sizes, "after the first", "<= 1.05")


def keys(
    run: Run,
    count: Annotated[int, Option("--keys", min=1000, max=10**8, help="In the table, whose dim is 64.")] = 10**7,
    folder: Folder = None,
) -> Report:
    """Keyed tables: lookups beside row numbers and TorchRec, memory, start-up, inserts and eviction. Needs Linux."""
    note = (
        f"A lookup has {_IDS_PER_LOOKUP:,} ids, on {run.threads} thread(s). A text has {_TEXT_LENGTHS[0]} to "
        f"{_TEXT_LENGTHS[1]} bytes. Start-up is the best of {_STARTS}, from the page cache. An update has "
        f"{_ROWS_PER_UPDATE:,} float rows, and goes to the writer without HTTP. Eviction runs at a tenth of the size."
    )
    report = Report(f"Keyed tables: {count:,} synthetic keys, int8 rows of dim {_DIM}", [note], plotted="ratio")
    plain, held = make_table("t", count, _DIM, "int8", run.rng()), _keys("int64", np.arange(count))
    keyed = _keyed(plain, held)
    assert keyed.key_map
    keyed.key_map.oldest(1)  # which queues rows for eviction
    report.compare("an int64 key's memory, bytes", _map_bytes(keyed) / count, 24.0, "the limit", "<= 1")
    for bag, distribution in itertools.product((1, 20), ("uniform", "zipf")):
        _lookups(report, plain, keyed, held.words, bag, distribution, run)
    _without_keys(report, keyed, run)
    with Lab(folder) as lab:
        for kind in ("keys", "vocabulary"):
            _serving_texts(report, plain, kind, lab)
        _inserts(report, plain, lab, run)
    for key_type in KEY_TYPES:
        _eviction(report, max(count // 10, 1000), key_type, run)
    return report
