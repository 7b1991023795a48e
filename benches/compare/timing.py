"""How a peer is timed. Each gets ready in a process of its own, side by side with others, and is then timed alone."""

import atexit
import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

WARM_UP_SECONDS = 2
TIMED_SECONDS = 1

Arrays = dict[str, NDArray[Any]]
Infer = Callable[[Arrays], Arrays]
# `p50_ms`, `p99_ms`, `per_second`, `error` and `load_ms`, as benches/latency.rs prints them.
Result = dict[str, Any]


@dataclass(frozen=True)
class Case:
    """A case of a fixture."""

    folder: Path
    name: str

    def arrays(self, side: str) -> Arrays:
        files = sorted((self.folder / self.name / side).iterdir())
        return {path.stem.replace("%2F", "/"): np.load(path) for path in files}


Load = Callable[[Case], Infer]
# Starts an engine, which does not count as loading.
Start = Callable[[], Load]


def repeat(infer: Infer, inputs: Arrays, seconds: float) -> list[float]:
    end, times = time.perf_counter() + seconds, []
    while time.perf_counter() < end:
        fresh = {name: array.copy() for name, array in inputs.items()}
        start = time.perf_counter()
        infer(fresh)
        times.append((time.perf_counter() - start) * 1e3)
    return times


def error_of(infer: Infer, case: Case) -> float:
    outputs, expected = infer(case.arrays("inputs")), case.arrays("outputs")
    errors = [np.linalg.norm(outputs[name].ravel() - it.ravel()) / np.linalg.norm(it) for name, it in expected.items()]
    return float(np.max(errors))


def serve(engine: Start, cases: list[Case], environment: dict[str, str], driver: Connection) -> None:
    """Loads the models, and when told to, runs them at once on a thread each."""
    os.environ.update(environment)
    load = engine()
    start = time.perf_counter()
    models = [(load(case), case) for case in cases]
    load_ms = (time.perf_counter() - start) * 1e3
    driver.send({"load_ms": load_ms, "error": max(error_of(*model) for model in models)})
    driver.recv()
    timed: list[list[float]] = []

    def run(infer: Infer, case: Case) -> None:
        repeat(infer, case.arrays("inputs"), WARM_UP_SECONDS)
        timed.append(repeat(infer, case.arrays("inputs"), TIMED_SECONDS))

    threads = [threading.Thread(target=run, args=model) for model in models]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if len(timed) < len(models):
        raise RuntimeError("a model failed while it was timed")
    p50, p99 = np.percentile(np.concatenate(timed), [50, 99])
    driver.send({"p50_ms": p50, "p99_ms": p99, "per_second": sum(map(len, timed)) / TIMED_SECONDS})


class Peer:
    def __init__(self, engine: Start, *cases: Case, **environment: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(engine, list(cases), environment, theirs))
        self.process.start()
        theirs.close()
        # After a failure elsewhere, Python would wait for it for ever.
        atexit.register(self.stop)
        self.result: Result = {}

    def ready(self) -> Result:
        self.result = self.result or self.pipe.recv()
        return self.result

    def stop(self) -> None:
        # Some peers crash or hang at exit.
        self.process.kill()
        self.process.join()

    def time(self) -> Result:
        return time_together([self])


def wait_for(peers: Iterable[Peer]) -> None:
    """Nothing is timed while another peer still compiles."""
    for peer in peers:
        peer.ready()


def time_together(peers: list[Peer]) -> Result:
    """The first one's result, with the throughput and the worst error of all."""
    wait_for(peers)
    for peer in peers:
        peer.pipe.send(None)
    results = [peer.result | peer.pipe.recv() for peer in peers]
    for peer in peers:
        peer.stop()
    totals = {"per_second": sum(it["per_second"] for it in results), "error": max(it["error"] for it in results)}
    return dict(results[0] | totals)
