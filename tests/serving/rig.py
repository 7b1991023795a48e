"""Programs that a test starts, and waiting for them. Every address is on loopback."""

import json
import os
import re
import shutil
import socket
import subprocess
import time
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"
# How long anything may take. Only a failing test waits for it.
PATIENCE = 120


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is missing; tests/run installs it")


def binary():
    return os.environ.get("VKSERVE_BINARY") or pytest.skip("VKSERVE_BINARY is not set; tests/run sets it")


def run(*command, **options):
    """The output of a command that must succeed."""
    result = subprocess.run(command, capture_output=True, text=True, timeout=5 * PATIENCE, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def until(condition, what):
    """The first true value of `condition`. A refused connection counts as false."""
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        with suppress(ConnectionError):
            if value := condition():
                return value
        time.sleep(0.1)
    pytest.fail(f"waited in vain until {what}")


def free_ports(count):
    """Ports for programs that cannot pick their own, from below the range that the system gives to clients."""
    lowest_given = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    ports = []
    for port in range(lowest_given - 1 - os.getpid() % 500 * 16, 1024, -1):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
        if len(ports) == count:
            return ports
    pytest.fail("there are no free ports")


def call(address, path, body=None, headers=None):
    """The status and body of a GET, or with `body` of a POST, on a connection of its own."""
    with closing(HTTPConnection(address, timeout=PATIENCE)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        response = connection.getresponse()
        return response.status, response.read()


def call_json(address, path, body=None):
    status, answer = call(address, path, body)
    assert status == 200, answer
    return json.loads(answer)


class Process:
    """A program whose output goes to a file."""

    def __init__(self, command, log, environment):
        self.name, self.log = Path(command[0]).name, log
        with log.open("w") as output:
            self.child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=os.environ | environment
            )

    def output(self):
        return self.log.read_text(errors="replace")

    def until(self, condition, what):
        """As `until`, but fails at once if the program has ended."""

        def while_running():
            assert self.child.poll() is None, f"{self.name} has ended:\n{self.output()[-4000:]}"
            return condition()

        return until(while_running, f"{self.name} {what}")

    def kill(self):
        self.child.kill()
        self.child.wait()


class Server(Process):
    def await_ready(self):
        self.http, self.grpc = (self.address(scheme) for scheme in ("http", "grpc"))
        self.until(lambda: call(self.http, "/v2/health/ready")[0] == 200, "is ready")
        return self

    def address(self, scheme):
        return self.until(lambda: re.search(rf"listening on {scheme}://(\S+)\n", self.output()), "listens")[1]

    def status(self):
        return call_json(self.http, "/status")


class Machine:
    """Starts programs, and ends them when its test or module is over."""

    def __init__(self, folder):
        self.folder, self.processes = folder, []

    def start(self, *command, kind=Process, **environment):
        log = self.folder / f"{len(self.processes)}.log"
        self.processes.append(kind([str(word) for word in command], log, environment))
        return self.processes[-1]

    def vkserve(self, *arguments, **environment):
        cache = str(self.folder / "cache")
        return self.start(binary(), *arguments, kind=Server, XDG_CACHE_HOME=cache, **environment).await_ready()

    def serve(self, *arguments, device="cpu", http="127.0.0.1:0", grpc="127.0.0.1:0", **environment):
        options = f"--device={device}", f"--http={http}", f"--grpc={grpc}"
        return self.vkserve("serve", *arguments, *options, **environment)

    def close(self):
        for process in reversed(self.processes):
            process.kill()
            # pytest shows this if the test has failed.
            print(f"--- {process.name}\n{process.output()[-4000:]}")
        assert not [process.name for process in self.processes if "panicked at" in process.output()]
