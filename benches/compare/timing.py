"""Times the peers. Each loads and compiles in a process of its own, beside the others, and is then timed alone."""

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


@dataclass(frozen=True)
class DeviceTimedInfer:
    """A loaded model that can also time its work on the device, without the copies and the host."""

    infer: Infer
    device_ms: Callable[[], float]

    def __call__(self, inputs: Arrays) -> Arrays:
        return self.infer(inputs)


LoadModel = Callable[[Case], Infer]
# Starting an engine does not count towards the time of a load.
StartEngine = Callable[[], LoadModel]


def time_repeatedly(infer: Infer, inputs: Arrays, seconds: float) -> list[float]:
    """Returns the milliseconds of each request. Each has its inputs in fresh memory."""
    end = time.perf_counter() + seconds
    times = []
    while time.perf_counter() < end:
        fresh = {name: array.copy() for name, array in inputs.items()}
        start = time.perf_counter()
        infer(fresh)
        times.append((time.perf_counter() - start) * 1e3)
    return times


def relative_error(infer: Infer, case: Case) -> float:
    """Returns the largest relative L2 error of any output."""
    outputs = infer(case.arrays("inputs"))
    expected = case.arrays("outputs")
    errors = [np.linalg.norm(outputs[name].ravel() - it.ravel()) / np.linalg.norm(it) for name, it in expected.items()]
    return float(np.max(errors))


def run_peer_process(
    start_engine: StartEngine, cases: list[Case], environment: dict[str, str], parent: Connection
) -> None:
    """Loads the models, and on a signal from `parent` times them all at once, on a thread each."""
    os.environ.update(environment)
    load = start_engine()
    start = time.perf_counter()
    models = [(load(case), case) for case in cases]
    load_ms = (time.perf_counter() - start) * 1e3
    parent.send({"load_ms": load_ms, "error": max(relative_error(*model) for model in models)})
    parent.recv()
    timed: list[list[float]] = []

    def run(infer: Infer, case: Case) -> None:
        time_repeatedly(infer, case.arrays("inputs"), WARM_UP_SECONDS)
        timed.append(time_repeatedly(infer, case.arrays("inputs"), TIMED_SECONDS))

    threads = [threading.Thread(target=run, args=model) for model in models]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if len(timed) < len(models):
        raise RuntimeError("a model failed while it was timed")
    p50, p99 = np.percentile(np.concatenate(timed), [50, 99])
    result = {"p50_ms": p50, "p99_ms": p99, "per_second": sum(map(len, timed)) / TIMED_SECONDS}
    first_model, _ = models[0]
    if len(models) == 1 and isinstance(first_model, DeviceTimedInfer):
        result["device_ms"] = first_model.device_ms()
    parent.send(result)


class Peer:
    """A peer's process, which starts to load its models at once."""

    def __init__(self, start_engine: StartEngine, *cases: Case, **environment: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, child_pipe = context.Pipe()
        self.process = context.Process(
            target=run_peer_process, args=(start_engine, list(cases), environment, child_pipe)
        )
        self.process.start()
        child_pipe.close()
        # After a failure elsewhere, Python would wait for the process for ever.
        atexit.register(self.stop)
        self.result: Result = {}

    def ready(self) -> Result:
        """Waits until the models are loaded, and returns `load_ms` and `error`."""
        if not self.result:
            self.result = self.pipe.recv()
        return self.result

    def stop(self) -> None:
        # Some peers crash or hang at exit.
        self.process.kill()
        self.process.join()

    def time(self) -> Result:
        return time_together([self])


def wait_until_ready(peers: Iterable[Peer]) -> None:
    """Call this before timing anything, so that no peer is still compiling."""
    for peer in peers:
        peer.ready()


def time_together(peers: list[Peer]) -> Result:
    """Times peers at once. Returns the first peer's result, with the total throughput and the worst error of all."""
    wait_until_ready(peers)
    for peer in peers:
        peer.pipe.send(None)
    results = [peer.result | peer.pipe.recv() for peer in peers]
    for peer in peers:
        peer.stop()
    totals = {"per_second": sum(it["per_second"] for it in results), "error": max(it["error"] for it in results)}
    return dict(results[0] | totals)
