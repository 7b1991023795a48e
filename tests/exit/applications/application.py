"""Usage: application.py LIBRARY DEVICE MODEL ENDING MOMENT MICROSECONDS

Runs an upscaler, and exits in the given way at the given moment. applications.rs lists the words.
"""

import ctypes
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import numpy as np
from upscale import upscale
from vkserve import Engine, Error, Library, Model

STATUS = 7
library_path, device, model_path, ending, moment, delay = sys.argv[1:]
library = Library(Path(library_path))


def start() -> Engine:
    # A software driver compiles inside a first run.
    return Engine(library, device=device, cache_dir="", shutdown_timeout_ms=200_000)


def load(engine: Engine) -> Model:
    return engine.load("upscaler", Path(model_path))


def infer(model: Model) -> None:
    large = upscale(model, np.full((2, 2, 3), (200, 120, 40), np.uint8))
    assert np.abs(large.astype(int) - (200, 120, 40)).max() <= 3, large


def load_and_infer(engine: Engine) -> None:
    infer(load(engine))
    engine.unload("upscaler")


def keep_busy(step: Callable[[], None]) -> None:
    def repeat() -> None:
        try:
            while True:
                step()
        except Exception as error:
            if not (isinstance(error, Error) and error.status == "VKS_STOPPED"):
                traceback.print_exc()
                os._exit(85)

    threading.Thread(target=repeat, daemon=True).start()


def has_an_engine() -> bool:
    try:
        return any(name.read_text().startswith("vks-root") for name in Path("/proc/self/task").glob("*/comm"))
    except OSError:
        return False


if moment == "starting":
    keep_busy(lambda: load_and_infer(start()))
    while not has_an_engine():
        time.sleep(0.001)
elif moment == "loading":
    engine = start()
    keep_busy(lambda: load_and_infer(engine))
else:
    engine = start()
    model = load(engine)
    infer(model)
    if moment == "inferring":
        keep_busy(lambda: infer(model))
    elif moment == "engine-first":
        engine.handle.close()
        infer(model)
        model.handle.close()
    elif moment == "model-first":
        model.handle.close()
        engine.handle.close()
    elif moment == "never-released":
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((engine, model)))
    else:
        assert moment == "left-to-the-interpreter"

time.sleep(int(delay) / 1e6)
if ending == "exit":
    sys.exit(STATUS)
elif ending == "exception":
    raise RuntimeError("the application gives up")
elif ending == "c-exit-on-a-thread":
    thread = threading.Thread(target=ctypes.CDLL(None).exit, args=[STATUS])
    thread.start()
    thread.join()
