"""Who does the work: this process, or the workers of a Dask cluster."""

import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from probekit.core.errors import InputError, ProbekitError, require
from probekit.study.settings.capture import CaptureSettings, WorkerSettings

if TYPE_CHECKING:
    from probekit.study.capture.planning import ModelProfile
    from probekit.study.capture.worker import Tick, Worker

WorkerTask = Callable[["Worker", "Tick"], Callable[[], None]]
"""Computes a shard, and returns the function that commits it. Doing it twice does no harm."""
Passed = Callable[[int, int], None]
"""Is told a task's number, and how many more of its tokens have passed through the model."""
_REPORT_SECONDS = 1


class LocalRunner:
    """One model in this process. A shard is written while the next is computed."""

    def __init__(self, settings: CaptureSettings, model: Any = None, tokenizer: Any = None) -> None:
        self._arguments = settings, model, tokenizer

    @cached_property
    def worker(self) -> "Worker":
        from probekit.study.capture.worker import Worker

        return Worker(*self._arguments)

    def describe(self) -> "ModelProfile":
        return self.worker.description

    def run(
        self,
        tasks: Sequence[WorkerTask],
        tick: "Tick",
        done: Callable[[int], None],
        passed: Passed = lambda number, tokens: None,
        committed: Callable[[], None] = lambda: None,
    ) -> None:
        """Compute and commit the tasks. ``done`` and ``passed`` are told a task's number."""

        def write(commit: Callable[[], None]) -> None:
            commit()
            committed()

        writing: Future[None] | None = None
        with ThreadPoolExecutor(1) as writer:
            for number, task in enumerate(tasks):
                with _reporting(self.worker, partial(passed, number)):
                    commit = task(self.worker, tick)
                if writing:
                    writing.result()
                writing = writer.submit(write, commit)
                del commit
                done(number)
            if writing:
                writing.result()


class ClusterRunner:
    """Tasks on Dask workers. The scheduler hands a dead worker's task to another."""

    def __init__(self, settings: CaptureSettings, client: Any) -> None:
        self._client = client
        self._description: ModelProfile | None = None
        paths = {"chat_template": settings.chat_template and settings.chat_template.resolve()}
        folder = Path(settings.model)
        model = str(folder.resolve()) if folder.is_dir() else settings.model
        self._settings = settings.model_copy(update=paths | {"model": model})

    def describe(self) -> "ModelProfile":
        """The model is loaded on a worker only, since this process may have no GPU."""
        if self._description is None:
            one = self._client.submit(_describe, self._settings, pure=False).result()
            speed = one.tokens_per_second * len(self._client.nthreads())
            self._description = one._replace(tokens_per_second=speed)
        return self._description

    def run(
        self,
        tasks: Sequence[WorkerTask],
        tick: "Tick",
        done: Callable[[int], None],
        passed: Passed = lambda number, tokens: None,
        committed: Callable[[], None] = lambda: None,
    ) -> None:
        import distributed

        topic = f"probekit-{uuid.uuid4()}"
        self._client.subscribe_topic(topic, lambda event: passed(*event[1]))
        futures = {
            self._client.submit(
                _perform, self._settings, task, topic, number, pure=False, priority=-number
            ): number
            for number, task in enumerate(tasks)
        }
        try:
            for future in distributed.as_completed(list(futures), loop=self._client.loop):
                future.result()
                # Dask computes a held result again if its worker dies, committed or not.
                future.release()
                committed()
                done(futures.pop(future))
        except distributed.KilledWorker as error:
            raise ProbekitError(
                "Several workers died on the same shard, perhaps for lack of memory. Committed "
                "shards are kept: run again with fewer or larger workers."
            ) from error
        finally:
            self._client.cancel(list(futures))
            self._client.unsubscribe_topic(topic)


Runner = LocalRunner | ClusterRunner

_RESIDENT: dict[str, "Worker"] = {}
_BUSY = threading.Lock()  # a model's hooks serve one task at a time


def _resident(settings: CaptureSettings) -> "Worker":
    """This process's model, loaded once."""
    import distributed
    import torch

    from probekit.study.capture.worker import Worker

    key = settings.model_dump_json()
    if key not in _RESIDENT:
        _RESIDENT.clear()
        if settings.workers and settings.device in ("auto", "cuda") and torch.cuda.is_available():
            gpu = int(distributed.get_worker().name) % torch.cuda.device_count()
            settings = settings.model_copy(update={"device": f"cuda:{gpu}"})
        _RESIDENT[key] = Worker(settings)
    return _RESIDENT[key]


def _describe(settings: CaptureSettings) -> "ModelProfile":
    with _BUSY:
        return _resident(settings).description


def _perform(settings: CaptureSettings, task: WorkerTask, topic: str, number: int) -> None:
    import distributed

    unsent, sent = 0, float("-inf")

    def report(tokens: int) -> None:
        nonlocal unsent, sent
        unsent += tokens
        if time.monotonic() - sent >= _REPORT_SECONDS:
            distributed.get_worker().log_event(topic, (number, unsent))
            unsent, sent = 0, time.monotonic()

    with _BUSY, _reporting(_resident(settings), report):
        commit = task(_resident(settings), lambda: None)
    commit()


@contextmanager
def _reporting(worker: "Worker", on_pass: Callable[[int], None]) -> Iterator[None]:
    network = worker.model.network
    before, network.on_pass = network.on_pass, on_pass
    try:
        yield
    finally:
        network.on_pass = before


@contextmanager
def cluster(settings: WorkerSettings) -> Iterator[Any]:
    """A Dask client, or None where the settings ask for no cluster."""
    if not settings.workers and not settings.scheduler:
        yield None
        return
    distributed = require("distributed", "Work on a cluster")
    with ExitStack() as stack:
        address = settings.scheduler
        if settings.workers:
            address = stack.enter_context(_local_cluster(distributed, settings.workers))
        try:
            client = distributed.Client(address, timeout=30, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"Cannot reach a Dask scheduler at {settings.scheduler}: {error}. Check that it "
                "runs, and its address."
            ) from error
        yield stack.enter_context(client)


def executor_of(client: Any) -> Executor | None:
    return None if client is None else client.get_executor(pure=False)


def _local_cluster(distributed: Any, workers: int) -> Any:
    import dask
    import joblib

    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, joblib.cpu_count() // workers))
    limits = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), threads)
    # Dask's own setting hands freed memory back at once, and faulting it in again is slow.
    malloc = {"MALLOC_TRIM_THRESHOLD_": 2**29, "MALLOC_MMAP_THRESHOLD_": 2**25}
    malloc["MALLOC_ARENA_MAX"] = 1
    options = {
        "distributed.nanny.environ": limits,
        "distributed.nanny.pre-spawn-environ": malloc | limits,
        # Dask's watch on itself would take a tenth of a core, which a small machine misses.
        "distributed.worker.profile.enabled": False,
        "distributed.admin.tick.interval": "1s",
        "distributed.admin.system-monitor.interval": "10s",
    }
    with dask.config.set(options):
        return distributed.LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            memory_limit=None,  # the plan bounds the memory; Dask would kill a worker mid-shard
            silence_logs=40,
        )
