"""Starts the server and its peers, and waits for them. Every address is on loopback."""

import json
import os
import re
import shutil
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import pytest

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"
# The seconds that anything may take. Only a failing test waits this long.
TIMEOUT = 120

T = TypeVar("T")


def program(name: str) -> str:
    """Finds a program on PATH, or skips the test."""
    return shutil.which(name) or pytest.skip(f"needs {name}")


def vkserve_binary() -> str:
    return os.environ.get("VKSERVE_BINARY") or pytest.skip("needs the server's binary in VKSERVE_BINARY")


def run(*command: str | Path, **options: Any) -> str:
    """Runs a command that must succeed, and returns its output."""
    result = subprocess.run(command, capture_output=True, text=True, timeout=5 * TIMEOUT, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wait_until(condition: Callable[[], T], description: str) -> T:
    """Polls `condition`, and returns its first true value. A refused connection counts as false."""
    deadline = time.monotonic() + TIMEOUT
    while time.monotonic() < deadline:
        with suppress(ConnectionError):
            if value := condition():
                return value
        time.sleep(0.1)
    pytest.fail(f"timed out waiting until {description}")


def free_ports(count: int) -> list[int]:
    """Finds ports for programs that cannot pick their own. The ports lie below the system's ephemeral range."""
    first_ephemeral = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    # Test runs on one machine start at different ports.
    highest = first_ephemeral - 1 - os.getpid() % 500 * 16
    ports = []
    for port in range(highest, 1024, -1):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
        if len(ports) == count:
            return ports
    pytest.fail("there are no free ports")


class Response(NamedTuple):
    status: int
    body: bytes


def fetch(address: str, path: str, body: str | bytes | None = None, headers: dict[str, str] | None = None) -> Response:
    """Sends a GET, or with `body` a POST, on a connection of its own."""
    with closing(HTTPConnection(address, timeout=TIMEOUT)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        response = connection.getresponse()
        return Response(response.status, response.read())


def fetch_json(address: str, path: str, body: str | None = None) -> Any:
    response = fetch(address, path, body)
    assert response.status == 200, response.body
    return json.loads(response.body)


class Process:
    """A running program, whose output goes to a log file."""

    def __init__(self, command: list[str], log: Path, environment: dict[str, str]) -> None:
        self.name = Path(command[0]).name
        self.log = log
        with log.open("w") as output:
            self.child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=os.environ | environment
            )

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def wait_until(self, condition: Callable[[], T], description: str) -> T:
        """Works like the function `wait_until`, but fails at once if the program has ended."""

        def while_running() -> T:
            assert self.child.poll() is None, f"{self.name} has ended:\n{self.output()[-4000:]}"
            return condition()

        return wait_until(while_running, f"{self.name} {description}")

    def kill(self) -> None:
        self.child.kill()
        self.child.wait()


class Server(Process):
    """A running vkserve. `http` and `grpc` are its addresses."""

    def await_ready(self) -> Self:
        self.http = self.await_address("http")
        self.grpc = self.await_address("grpc")
        self.wait_until(lambda: fetch(self.http, "/v2/health/ready").status == 200, "is ready")
        return self

    def await_address(self, scheme: str) -> str:
        return self.wait_until(lambda: re.search(rf"listening on {scheme}://(\S+)\n", self.output()), "listens")[1]

    def status(self) -> Any:
        return fetch_json(self.http, "/status")


class Launcher:
    """Starts programs, and kills them when its test or module is over."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.processes: list[Process] = []

    def start(self, *command: str | Path, kind: type[Process] = Process, **environment: str) -> Any:
        log = self.folder / f"{len(self.processes)}.log"
        process = kind([str(word) for word in command], log, environment)
        self.processes.append(process)
        return process

    def vkserve(self, *arguments: str | Path, **environment: str) -> Server:
        cache = str(self.folder / "cache")
        server = self.start(vkserve_binary(), *arguments, kind=Server, XDG_CACHE_HOME=cache, **environment)
        return server.await_ready()

    def serve(
        self,
        *arguments: str | Path,
        device: str = "cpu",
        http: str = "127.0.0.1:0",
        grpc: str = "127.0.0.1:0",
        **environment: str,
    ) -> Server:
        options = [f"--device={device}", f"--http={http}", f"--grpc={grpc}"]
        return self.vkserve("serve", *arguments, *options, **environment)

    def close(self) -> None:
        for process in reversed(self.processes):
            process.kill()
            # pytest shows this if the test has failed.
            print(f"--- {process.name}\n{process.output()[-4000:]}")
        assert not [process.name for process in self.processes if "panicked at" in process.output()]
