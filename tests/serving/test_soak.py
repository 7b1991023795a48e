"""A soak test: valid, invalid and abandoned requests do not make the server grow."""

import gzip
import json
import os
import socket
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from clients import PROTOCOLS, Client
from models import Linear
from processes import TIMEOUT, fetch, wait_until
from tritonclient.utils import InferenceServerException

LEFT_TO_FULL = pytest.mark.skipif("VKSERVE_FULL" not in os.environ, reason="left to tests/run --full")
INTERVALS = 10
CALLERS = 2
MAX_BODY = 1 << 18
# glibc keeps freed memory for each thread, and in half a minute that has not levelled off. With these settings it keeps
# next to none, so the process's size is the memory in use.
NO_FREE_LISTS = "glibc.malloc.tcache_count=0:glibc.malloc.arena_max=1:glibc.malloc.mmap_threshold=16384"
INFER = "/v2/models/linear/infer"


def body(**changes):
    return json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 16], "data": [1] * 16} | changes]})


# A body, its headers, and the status that it must get.
POSTS = [
    (body(), {}, 200),
    (gzip.compress(body().encode()), {"Content-Encoding": "gzip"}, 200),
    (body()[:-9], {}, 400),
    (body(name="wrong"), {}, 400),
    (body(datatype="FP33"), {}, 400),
    (body(data=[1] * 15), {}, 400),
    (body(shape=[1 << 40, 1 << 40]), {}, 400),
    (body(data="@").replace('"@"', "[" * 5000 + "]" * 5000), {}, 400),
    (body(), {"Inference-Header-Content-Length": "99999"}, 400),
    (body(), {"Content-Encoding": "gzip"}, 400),
    (body(), {"Content-Encoding": "unheard-of"}, 415),
    (gzip.compress(b" " * (2 * MAX_BODY)), {"Content-Encoding": "gzip"}, 413),
]
HEAD = f"POST {INFER} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body())}\r\n\r\n"
# Each of these is sent on a connection that is then closed unread.
ABANDONED = ["", "nonsense\r\n\r\n", HEAD[:20], HEAD + body()[:9], HEAD + body()]


def one_round(server, own_model):
    """Sends each kind of request on new connections, closes them, and returns the number of requests."""
    linear = Linear("linear")
    unknown = uuid.uuid4().hex
    for content, headers, status in POSTS:
        assert fetch(server.http, INFER, content, headers).status == status, (content[:80], headers)
    paths = {"/metrics": 200, "/status": 200, "/": 200, f"/v2/models/{unknown}": 404, f"/{unknown}": 404}
    for path, status in paths.items():
        assert fetch(server.http, path).status == status, path

    for protocol in PROTOCOLS:
        host, port = getattr(server, protocol).split(":")
        for text in ABANDONED:
            with socket.create_connection((host, port), TIMEOUT) as connection:
                connection.sendall(text.encode())
        with Client(protocol, server) as client:
            for rows in (1, 2, 7, 32, 100):
                client.assert_answers(linear, rows)
            x, _ = linear.sample()
            for model, inputs in ((unknown, {"x": x}), ("linear", {"x": x[:, 1:]}), ("linear", {unknown: x})):
                with pytest.raises(InferenceServerException, match="40[04]|NOT_FOUND|INVALID_ARGUMENT"):
                    client.infer(model, inputs)
            with pytest.raises(InferenceServerException, match="broken"):
                client.raw.load_model("broken")
            client.raw.load_model(own_model.name)
            client.assert_answers(own_model)
            client.raw.unload_model(own_model.name)
    return len(POSTS) + len(paths) + len(PROTOCOLS) * (len(ABANDONED) + 12)


def run_interval(server, models, seconds):
    """Each caller sends at most 100 requests a second, and at least ten rounds however slow the machine is."""

    def caller(model):
        end = time.monotonic() + seconds
        rounds = []
        while (start := time.monotonic()) < end or len(rounds) < 10:
            rounds.append(one_round(server, model))
            time.sleep(max(0, start + rounds[-1] / 100 - time.monotonic()))
        return sum(rounds)

    with ThreadPoolExecutor(CALLERS) as pool:
        return sum(pool.map(caller, models))


@pytest.mark.parametrize(
    ("seconds", "tunables", "slack"),
    [
        pytest.param(30, NO_FREE_LISTS, 256 << 10, id="memory-in-use"),
        pytest.param(600, "", 2 << 20, id="with-free-lists", marks=LEFT_TO_FULL),
    ],
)
def test_memory_threads_and_descriptors_stay_flat(launcher, tmp_path, seconds, tunables, slack):
    Linear("linear").write(tmp_path)
    models = [Linear(f"caller-{number}", 256, 64).write(tmp_path) for number in range(CALLERS)]
    (tmp_path / "broken.onnx").write_text("<html>")
    # Each thread has free lists of its own, so their number must not follow the machine's cores.
    options = ["--load=request", f"--max-body={MAX_BODY}", "--workers=2", "--cpu-threads=2"]
    server = launcher.serve(tmp_path, *options, GLIBC_TUNABLES=tunables)
    assert fetch(server.http, "/v2/repository/models/linear/load", "").status == 200
    process = psutil.Process(server.child.pid)

    def measure_at_rest():
        listening = {psutil.CONN_LISTEN}
        wait_until(lambda: {each.status for each in process.connections()} == listening, "every connection is closed")
        memory = process.memory_info()
        return memory.rss - memory.shared, process.num_threads(), process.num_fds()

    run_interval(server, models, seconds / INTERVALS)
    requests = 0
    samples = [measure_at_rest()]
    for _ in range(INTERVALS):
        requests += run_interval(server, models, seconds / INTERVALS)
        samples.append(measure_at_rest())
    memory, threads, descriptors = zip(*samples, strict=True)
    print(f"{requests} requests\nKiB {[size >> 10 for size in memory]}\nthreads {threads}\ndescriptors {descriptors}")

    assert min(memory[-3:]) <= memory[0] + slack
    wait_until(lambda: process.num_threads() <= threads[0], f"the threads are back to {threads[0]}")
    wait_until(lambda: process.num_fds() <= descriptors[0], f"the descriptors are back to {descriptors[0]}")
