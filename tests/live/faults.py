"""A real server under readers, new rows, keys and heads, refreshes, roll-backs and compactions, killed at random.

A long run: python -m tests.live.faults --kills 200 --workers 2 --seed 1
Other flags, such as --ssd b=2x2 --ssd texts=2x2, go to the server.
"""

import argparse
import contextlib
import itertools
import random
import re
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import psutil

import cpu_tbe
from cpu_tbe.embedding.change import Change
from cpu_tbe.snapshot.delta import encode_delta
from tests.backends.sharding.models import WAYS, split
from tests.live.models import DIM, ROWS, TOWERS, tower_bias, with_towers
from tests.live.oracle import KEYS, Read, Write, first_keys, judge
from tests.serving import Server

MODEL = "/v1/models/m"
PATIENCE = 300
# How each keyed table spells the judge's keys.
SPELLINGS = {"integers": lambda key: (key - 1) << 58, "texts": lambda key: f"{'k' * (key % 4)}{key}"}
EVERY_ROW = [{"a": n % ROWS, "b": n % ROWS} for n in range(KEYS)]
EVERY_KEY = [row | {table: spell(n) for table, spell in SPELLINGS.items()} for n, row in enumerate(EVERY_ROW)]


def save(folder, number, producers):
    """Each snapshot has its keys in other rows, and another capacity."""
    tables = [cpu_tbe.Table.from_float(name, np.full((ROWS, DIM), -number), "fp32") for name in "ab"]
    keys, capacity = first_keys(number)
    rows, settings = (
        [[-number, -1 if key is None else key, -number] for key in keys],
        {"evict": "oldest", "fallback": 1},
    )
    for name, spell in SPELLINGS.items():
        spelled = [None if key is None else spell(key) for key in keys]
        tables.append(cpu_tbe.Table.from_float(name, rows, "fp32", keys=spelled, capacity=capacity, **settings))
    with_towers(tables, -number).save(folder, producers=producers)
    return folder


def workers_of(server):
    found = []
    for child in psutil.Process(server.process.pid).children():
        with contextlib.suppress(psutil.Error):
            found += [child] if "spawn_main" in " ".join(child.cmdline()) else []
    return found


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


class Run:
    def __init__(self, folder, workers, seed, sabotage="", flags=(), shard_by=None):
        self.root, self.workers, self.seed, self.shard_by = folder / "m", workers, seed, shard_by
        self.publish(1)
        self.server = Server(
            *(self.root, "--workers", workers, "--threads", 1, "--log-bytes", 1 << 18, *flags),
            command=(sys.executable, "-m", "tests.live.slowed_server"),
            env={"SABOTAGE": sabotage, "TMPDIR": str(folder)},
        )
        self.writes, self.reads, self.counts = [], [], Counter()
        self.acknowledged, self.sequences = 0, {}
        self.values, self.noting, self.done = itertools.count(1), threading.Lock(), threading.Event()

    def publish(self, number, producers=None):
        if self.shard_by:
            whole = save(self.root.with_name(f"whole-{number}"), number, producers)
            split(whole, self.root / str(number), self.shard_by, shards=2)
        else:
            save(self.root / str(number), number, producers)

    def post(self, http, verb, refusals=(), **request):
        """The reply; None if it was lost; False if it is one of the expected refusals."""
        try:
            response = http.post(f"{MODEL}:{verb}", **request)
        except httpx.TransportError as error:
            assert not isinstance(error, httpx.TimeoutException)
            time.sleep(0.05)
            return None
        reply = response.json()
        if response.status_code != 200:
            assert reply["code"] in ("unavailable", *refusals), reply
            return None if reply["code"] == "unavailable" else False
        with self.noting:  # a read counts too: what one client has seen, no later one may miss
            self.acknowledged = max(self.acknowledged, reply["revision"])
        return reply

    def write(self, http, rng, producer):
        for sequence in itertools.takewhile(lambda _: not self.done.is_set(), itertools.count(1)):
            value, ids = next(self.values), {table: rng.sample(range(ROWS), 5) for table in "ab"}
            rows = tuple((table, row) for table in ids for row in ids[table])
            self.writes.append(write := Write("update", self.acknowledged, value, rows, producer, sequence))
            named = rng.sample(range(KEYS), rng.choice([3, 3, 5]))
            write.keys, write.deleted = named[:3], named[3:]
            tables = {table: (rows, [[value] * DIM] * len(rows)) for table, rows in ids.items()}
            for table, spell in SPELLINGS.items():
                keys, deleted = ([*map(spell, each)] for each in (write.keys, write.deleted))
                tables[table] = {"keys": keys, "rows": [[value, key, value] for key in write.keys], "delete": deleted}
            write.towers = [tower for tower in TOWERS if rng.random() < 0.3]
            body = encode_delta(Change.of(tables, {f"{tower}.0.bias": tower_bias(value) for tower in write.towers}))
            request = {"content": body, "params": {"producer": producer, "sequence": sequence}}
            request["headers"] = {"Content-Type": "application/octet-stream"}
            while not (reply := self.post(http, "update", **request)):
                if self.done.is_set():
                    return
            if reply["duplicate"]:
                write.applied_by = reply["revision"]
            else:
                write.revision = reply["revision"]
            self.sequences[producer] = sequence
            self.counts["retries found applied" if reply["duplicate"] else "updates"] += 1
            self.counts["evictions"] += reply.get("evicted_keys", 0)
            self.counts["heads"] += bool(write.towers)
            time.sleep(rng.uniform(0, 0.03))

    def read_once(self, http, instances=EVERY_KEY):
        after = self.acknowledged
        if reply := self.post(http, "lookup", json={"instances": instances}):
            found = reply["embeddings"]
            values = {(table, row): found[table][row] for table in "ab" for row in range(ROWS)}
            by_key = [found[table] for table in SPELLINGS if table in found]
            self.reads.append(Read(after, reply["revision"], reply["snapshot"], values, by_key))
        return reply

    def predict_once(self, http, rows):
        after, request = self.acknowledged, {"instances": EVERY_ROW[:rows], "outputs": list(TOWERS)}
        if reply := self.post(http, "predict", json=request):
            found = {tower: [each[tower] for each in reply["predictions"]] for tower in TOWERS}
            values = {(TOWERS[t], n % ROWS): row[:1] for t in TOWERS for n, row in enumerate(found[t])}
            biases = {tower: {row[1] for row in found[tower]} for tower in TOWERS}
            self.reads.append(Read(after, reply["revision"], reply["snapshot"], values, [], biases))

    def read(self, http, rng):
        while not self.done.wait(rng.uniform(0, 0.02)):  # each of these takes another path
            if rng.random() < 0.6:
                self.read_once(http, rng.choice([EVERY_ROW, EVERY_KEY]))
            else:
                self.predict_once(http, rng.choice([2, KEYS]))

    def administer(self, http, rng):
        numbers, served, earlier = itertools.count(2), 1, None
        while not self.done.wait(rng.uniform(0, 0.6)):
            if rng.random() < 0.6:
                target = max(0, self.acknowledged - rng.randrange(6))
                self.writes.append(write := Write("rollback", self.acknowledged, target))
                reply = self.post(http, "rollback", ["cannot_roll_back"], json={"revision": target})
                if reply is False:
                    self.writes.remove(write)
            elif earlier and rng.random() < 0.4:
                self.writes.append(write := Write("refresh", self.acknowledged, earlier))
                while (reply := self.post(http, "refresh", json={"snapshot": earlier})) is None:
                    if self.done.is_set():
                        return
                served, earlier = earlier, None
            else:
                includes = {name: max(0, last - rng.randrange(4)) for name, last in self.sequences.copy().items()}
                includes = {name: last for name, last in includes.items() if rng.random() < 0.7}
                self.writes.append(write := Write("refresh", self.acknowledged, next(numbers), includes=includes))
                self.publish(write.value, includes)
                while (reply := self.post(http, "refresh", ["replay_conflict"], json={})) is None:
                    if self.done.is_set():
                        return
                if reply is False:  # nothing else may bring that snapshot in, not even a restart
                    self.writes.remove(write)
                else:
                    served, earlier = write.value, served
                    for old in self.root.glob("[0-9]*"):
                        if int(old.name) not in (served, earlier):
                            shutil.rmtree(old)
                    self.counts["updates replayed"] += reply["replayed_updates"]
            if reply and reply.get("changed", True):
                write.revision = reply["revision"]
                self.counts[write.kind] += 1
                self.counts["updates restored"] += reply.get("restored_updates", 0)

    def kill(self, whom, rng):
        self.counts[f"kills of {whom}"] += 1
        workers = workers_of(self.server)
        if whom == "a worker":
            wait_until(lambda: workers.extend(() if workers else workers_of(self.server)) or workers)
            return rng.choice(workers).kill()
        with contextlib.suppress(httpx.TransportError):  # a count for the report; it starts again with the server
            metrics = self.server.http.get("/metrics").text
            self.counts["compactions"] += int(float(re.findall(r"compactions_total\S* (\S+)", metrics)[-1]))
        time.sleep(rng.uniform(0, 0.05))
        if whom == "the supervisor":  # its workers must then leave by themselves
            self.server.process.kill()
        else:
            self.server.kill()
        wait_until(lambda: all(map(has_ended, workers)))
        self.server.kill()
        return self.server.start()

    def client(self, job, number, *arguments):
        with httpx.Client(base_url=self.server.url, timeout=PATIENCE, trust_env=False) as http:
            job(http, random.Random(f"{self.seed} {number}"), *arguments)

    def go(self, victims, updates_between=(5, 40)):
        rng = random.Random(self.seed)
        jobs = [(self.write, "p"), (self.write, "q"), (self.write, "r"), (self.read,), (self.read,), (self.administer,)]
        self.server.start()
        try:
            with ThreadPoolExecutor(len(jobs)) as pool:
                clients = [pool.submit(self.client, job, n, *rest) for n, (job, *rest) in enumerate(jobs)]
                try:
                    for whom in [*victims, None]:
                        goal, reads = self.counts["updates"] + rng.randint(*updates_between), len(self.reads) + 5
                        wait_until(
                            lambda goal=goal, reads=reads: (
                                (self.counts["updates"] >= goal and len(self.reads) >= reads)
                                or any(client.done() and client.result() for client in clients)
                            )
                        )
                        time.sleep(rng.uniform(0, 0.05))
                        if whom:
                            self.kill(whom, rng)
                finally:
                    self.done.set()
            for client in clients:
                client.result()
            wait_until(lambda: self.read_once(self.server.http))
            self.predict_once(self.server.http, KEYS)
        finally:
            self.server.kill()
        judge(self.writes, self.reads)
        assert "Traceback" not in self.server.log(), self.server.log()
        return self.counts | Counter(reads=len(self.reads), revisions=self.acknowledged)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("--kills", 200), ("--workers", 2), ("--seed", 1)):
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--shard-by", choices=WAYS, help="serve snapshots of two shards")
    options, flags = parser.parse_known_args()
    kinds = ["a worker"] * 4 + ["the supervisor", "everything"] if options.workers > 1 else ["everything"]
    with tempfile.TemporaryDirectory() as temporary:
        run = Run(Path(temporary), options.workers, options.seed, flags=flags, shard_by=options.shard_by)
        counts = run.go(random.Random(options.seed).choices(kinds, k=options.kills))
    print("no violation:", dict(sorted(counts.items())))
