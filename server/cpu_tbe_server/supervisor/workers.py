"""Several worker processes over one copy of the tables.

The supervisor holds the state and is the only writer, so a worker can die at any moment without leaving half an
update. Workers are spawned, never forked, as threading layers do not survive a fork.
"""

import contextlib
import multiprocessing
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from cpu_tbe.errors import InvalidInput
from cpu_tbe.live.errors import Unavailable
from cpu_tbe.live.interface import LiveModel, LiveSettings, logger
from cpu_tbe.live.recommender import LiveRecommender, RecommenderSettings
from cpu_tbe.live.supervisor import SharedLoader
from cpu_tbe.live.worker_model import WorkerModel
from cpu_tbe.live.writer import Writer
from cpu_tbe.system.cgroups import usable_cpus
from cpu_tbe_server.protocols.http.accepting import HttpServer
from cpu_tbe_server.protocols.http.endpoint import refuse_early
from cpu_tbe_server.service.loop_budget import LoopBudget
from cpu_tbe_server.service.peers import Peers
from cpu_tbe_server.service.settings import Settings
from cpu_tbe_server.supervisor.board import Board
from cpu_tbe_server.supervisor.logs import configure_logs, flush_logs
from cpu_tbe_server.supervisor.pool import Pool, Worker
from cpu_tbe_server.supervisor.watch import SupervisorWatch

OnReady: TypeAlias = Callable[[], object]
Served: TypeAlias = tuple[Mapping[str, LiveModel], Mapping[str, LiveRecommender]]
Serve: TypeAlias = Callable[[Settings, Served, socket.socket, Peers, OnReady], None]
Links: TypeAlias = Mapping[str, tuple[socket.socket, int]]  # each model's connection to the supervisor, and threads

_DRAINED_SECONDS = 5  # past --drain-timeout, before a worker is killed


def _worker_main(
    serve: Serve,
    settings: Settings,
    listener: socket.socket,
    links: Links,
    recommenders: Sequence[tuple[RecommenderSettings, socket.socket]],
    report: socket.socket,
    board: Board,
    number: int,
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the supervisor too, which stops us in order
    configure_logs(settings)
    try:
        watch = SupervisorWatch()
        models = {name: WorkerModel(name, *link, watch.why_stopped) for name, link in links.items()}
        others: dict[str, LiveRecommender] = {}
        for each, link in recommenders:
            from cpu_tbe.live.shared_recommender import WorkerRecommender

            others[each.name] = WorkerRecommender(each, link, models, watch.why_stopped)
        serve(
            settings, (models, others), listener, board.peers_of(number, watch.why_stopped), lambda: report.send(b"+")
        )
    except Exception:  # Python's own report could wait for ever on a full pipe
        logger.exception("a worker failed")
        sys.exit(1)
    finally:
        flush_logs()


@contextlib.contextmanager
def _stop_signals() -> Iterator[socket.socket]:
    """A socket that becomes readable on SIGTERM or SIGINT."""
    readable, writable = socket.socketpair()
    kinds = (signal.SIGTERM, signal.SIGINT)
    previous = [signal.signal(kind, lambda *_: writable.send(b"!")) for kind in kinds]
    with readable, writable:
        try:
            yield readable
        finally:
            for kind, handler in zip(kinds, previous, strict=True):
                signal.signal(kind, handler)


def _leave_deleted_folder() -> None:
    """A process can be spawned only from a working folder that exists."""
    try:
        os.getcwd()
    except FileNotFoundError:
        os.chdir("/")


def _start_refusing(listener: socket.socket, settings: Settings) -> Callable[[], None]:
    """Answer in the workers' place, so that callers do not hang in the listen backlog. Returns how to stop."""

    async def refuse(scope: Any, *_: object) -> None:
        scope["state"]["connection"].shutdown()  # after this reply, so that its caller finds a new worker
        await refuse_early(scope, Unavailable("no worker is running; the server is starting new ones"))

    server = HttpServer(refuse, listener.dup(), settings, LoopBudget())
    threading.Thread(target=server.run, name="stand-in", daemon=True).start()
    return server.stop


def open_recommenders(
    recommenders: Sequence[RecommenderSettings],
    writers: Mapping[str, Writer],
    sharing: Mapping[str, Any],
    cleanup: contextlib.ExitStack,
) -> dict[str, LiveRecommender]:
    """Their models' jobs then start. A server without one does not import Arrow."""
    opened: dict[str, LiveRecommender] = {}
    for each in recommenders:
        from cpu_tbe.live.recommender_writer import RecommenderWriter

        writer = RecommenderWriter(each, writers, sharing.get(each.name))
        opened[each.name] = cleanup.enter_context(contextlib.closing(writer))
    for name in {name for each in recommenders for name in each.models.values()}:
        writers[name].start_jobs()
    return opened


def run_workers(
    models: Sequence[LiveSettings],
    recommenders: Sequence[RecommenderSettings],
    settings: Settings,
    listener: socket.socket,
    serve: Serve,
    on_ready: OnReady,
) -> None:
    """Run `serve`, which must be picklable, in each worker until SIGTERM or SIGINT. Call on the main thread."""
    if not hasattr(os, "memfd_create"):
        raise InvalidInput("several workers share memory in a way that needs Linux; serve with one worker")
    context, threads = multiprocessing.get_context("spawn"), max(1, usable_cpus() // settings.workers)
    loaders, board = {model.name: SharedLoader(settings.workers) for model in models}, Board(settings.workers)
    generations, sharing = {name: loader.generations for name, loader in loaders.items()}, {}
    for each in recommenders:
        from cpu_tbe.live.shared_recommender import WithWorkers

        sharing[each.name] = WithWorkers(each, loaders)
        generations[each.name] = sharing[each.name].generations

    def spawn(number: int) -> Worker:
        _leave_deleted_folder()
        pairs, (report, reporting) = {name: socket.socketpair() for name in generations}, socket.socketpair()
        links = {model.name: (pairs[model.name][1], model.threads or threads) for model in models}
        others = [(each, pairs[each.name][1]) for each in recommenders]
        arguments = serve, settings, listener, links, others, reporting, board, number
        process = context.Process(target=_worker_main, args=arguments, name="cpu-tbe worker")
        process.start()
        reporting.close()
        for _, theirs in pairs.values():
            theirs.close()
        for name, (ours, _) in pairs.items():
            generations[name].join(ours, writers.get(name) or opened[name], process.kill)
        return Worker(process, report)

    pool = Pool(settings.workers, spawn, lambda: _start_refusing(listener, settings), board.report_crashing)
    with contextlib.ExitStack() as cleanup:
        writers = {m.name: cleanup.enter_context(contextlib.closing(Writer(m, loaders[m.name]))) for m in models}
        opened = open_recommenders(recommenders, writers, sharing, cleanup)
        stop = cleanup.enter_context(_stop_signals())
        try:
            pool.run(stop, on_ready)
        finally:
            listener.close()  # else new connections would queue with nobody to take them
            pool.close(settings.drain_timeout + _DRAINED_SECONDS)
