"""Nothing optional can stop a real server, and its health checks tell what does."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading

import httpx
import psutil
import pytest

from cpu_tbe.bench.serve_load import free_port
from tests.live.faults import has_ended, wait_until, workers_of
from tests.server.models import refused
from tests.server.test_operations import metric
from tests.serving import serving

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="several workers need Linux")]
MODEL, ONCE = "/v1/models/plain", {"Connection": "close"}
HEALTH = "/v2/health/live", "/v2/health/ready", "/v2/models/plain/ready"
UPDATE = {"tables": {"u": {"ids": [0], "rows": [[1] * 64]}}}


def look(http):
    return http.post(f"{MODEL}:lookup", json={"instances": [{"t": 1}]}, headers=ONCE)


def statuses(server):
    return [server.http.get(path, headers=ONCE).status_code for path in HEALTH]


def kill(workers):
    for worker in workers:
        worker.kill()
    wait_until(lambda: all(map(has_ended, workers)))


@pytest.fixture
def pair(roots, tmp_path):
    """A server of two workers, whose temporary folder is also its working folder."""
    (folder := tmp_path / "temporary").mkdir()
    command = ("env", "-C", folder, sys.executable, "-m", "cpu_tbe")
    flags = "--workers", 2, "--state-dir", tmp_path / "state"
    with serving(roots["plain"], *flags, env={"TMPDIR": str(folder)}, command=command) as server:
        server.http.headers.update(ONCE)
        server.folder = folder
        yield server


def test_workers_need_no_folder_and_callers_are_refused_while_there_is_none(pair):
    for _ in range(6):
        assert look(pair.http).is_success
    assert pair.http.get("/v1/models/nope").status_code == 404  # a new kind of reply
    assert not list(pair.folder.iterdir())  # so a full disk has nothing to fail
    shutil.rmtree(pair.folder)
    kill(workers_of(pair))
    wait_until(lambda: len(workers_of(pair)) == 2)
    with contextlib.ExitStack() as stack:
        for worker in workers_of(pair):  # as they start
            worker.suspend()
            stack.callback(worker.resume)
        assert "no worker is running" in refused(look(pair.http), 503, "unavailable")
        assert statuses(pair) == [503] * 3
    wait_until(lambda: look(pair.http).is_success)
    wait_until(lambda: all(statuses(pair) == [200] * 3 for _ in range(10)))
    assert metric(pair, "request_seconds_count", route="lookup", status="200") == 7  # the dead workers' too
    assert "Traceback" not in pair.log()


def test_a_crash_loop_backs_off_and_shows_in_readiness(pair):
    steady, _ = workers_of(pair)
    for _ in range(5):
        wait_until(lambda: len(workers_of(pair)) == 2)
        kill([worker for worker in workers_of(pair) if worker != steady])
    wait_until(lambda: re.findall(r"starting another in (\d+) s", pair.log()) == ["1", "2", "4"])
    assert "1 of 2 workers keep dying" in refused(pair.http.get(HEALTH[1]), 503, "unhealthy")
    assert statuses(pair) == [200, 503, 503] and pair.http.get(HEALTH[0]).json() == {"live": True, "ready": False}
    assert look(pair.http).is_success and not pair.http.get(MODEL).json()["ready"]
    wait_until(lambda: statuses(pair) == [200] * 3)


def test_a_supervisor_out_of_descriptors_goes_on_and_replaces_its_worker_later(pair):
    supervisor = psutil.Process(pair.process.pid)
    limit = supervisor.rlimit(psutil.RLIMIT_NOFILE)
    supervisor.rlimit(psutil.RLIMIT_NOFILE, (8, limit[1]))
    kill(workers_of(pair)[:1])
    wait_until(lambda: "cannot start a worker: [Errno 24]" in pair.log())
    assert look(pair.http).is_success
    supervisor.rlimit(psutil.RLIMIT_NOFILE, limit)
    wait_until(lambda: len(workers_of(pair)) == 2)


def test_a_stopped_supervisor_fails_health_checks_and_writes_but_not_reads(pair):
    supervisor = psutil.Process(pair.process.pid)
    supervisor.suspend()
    try:
        assert "supervisor process is stopped" in refused(pair.http.get(MODEL), 503, "unavailable")
        wait_until(lambda: all(statuses(pair) == [503] * 3 for _ in range(10)))
        refused(pair.http.post(f"{MODEL}:update", json=UPDATE), 503, "unavailable")
        assert look(pair.http).is_success and metric(pair, "batch_size_count") == 1
    finally:
        supervisor.resume()
    wait_until(lambda: all(statuses(pair) == [200] * 3 for _ in range(10)))
    wait_until(lambda: pair.http.post(f"{MODEL}:update", json=UPDATE).is_success)


@contextlib.contextmanager
def logging_to(log, root, state, *flags):
    port = free_port()
    command = [sys.executable, "-m", "cpu_tbe", "serve", root, "--port", port, "--state-dir", state, "--access-log"]
    with (
        subprocess.Popen(list(map(str, [*command, *flags])), stderr=log) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http,
    ):

        def answers():
            assert process.poll() is None
            with contextlib.suppress(httpx.ConnectError):
                return look(http).is_success

        try:
            wait_until(answers)
            yield http
            assert look(http).is_success and http.post(f"{MODEL}:refresh").is_success
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()


@pytest.mark.parametrize("fault", ["full", "closed", "blocked"])
def test_a_log_that_cannot_be_written(roots, tmp_path, fault):
    reading, writing = os.pipe()
    if fault == "blocked":
        os.set_blocking(writing, False)
        os.write(writing, bytes(1 << 20))  # as much as it takes
        os.set_blocking(writing, True)
    with open(reading) as pipe, open(writing, "w") as log, open("/dev/full", "w") as full:
        if fault == "closed":
            pipe.close()
        with logging_to(full if fault == "full" else log, roots["plain"], tmp_path, "--workers", 2) as http:
            assert http.post(f"{MODEL}:update", json=UPDATE).is_success


def test_a_log_that_was_blocked_says_how_many_lines_it_dropped(roots, tmp_path):
    (reading, writing), lines = os.pipe(), []
    with open(reading) as pipe:
        reader = threading.Thread(target=lambda: lines.extend(map(json.loads, pipe)))
        with open(writing, "w") as log, logging_to(log, roots["plain"], tmp_path) as http:
            for _ in range(7000):
                assert http.get(HEALTH[0]).is_success
            reader.start()
            wait_until(lambda: len(lines) > 3000)
        reader.join()
    dropped = sum(line.get("dropped_lines", 0) for line in lines)
    assert dropped > 0 and dropped + sum(line.get("route") == "health" for line in lines) == 7000
