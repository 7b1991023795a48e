"""Runs a server on loopback for the length of a measurement."""

import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection

PROTOCOLS = {"http": "HTTP", "grpc": "gRPC"}

# The port of each protocol.
Ports = dict[str, int]


def free_ports() -> Ports:
    with socket.create_server(("127.0.0.1", 0)) as http, socket.create_server(("127.0.0.1", 0)) as grpc:
        return {"http": http.getsockname()[1], "grpc": grpc.getsockname()[1]}


def is_ready(port: int) -> bool:
    with suppress(OSError):
        connection = HTTPConnection("127.0.0.1", port, timeout=5)
        connection.request("GET", "/v2/health/ready", headers={"Connection": "close"})
        return connection.getresponse().status == 200
    return False


@contextmanager
def running_server(command: list[str], ports: Ports) -> Iterator[None]:
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            deadline = time.monotonic() + 120
            while not is_ready(ports["http"]):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{command[0]} did not get ready:\n{log.read()}")
                time.sleep(0.1)
            yield
        finally:
            process.terminate()


def address_flags(ports: Ports) -> list[str]:
    """The flags with which `vkserve serve` listens on these ports."""
    return [f"--{protocol}=127.0.0.1:{port}" for protocol, port in ports.items()]
