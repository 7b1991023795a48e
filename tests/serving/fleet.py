"""Starts three replicas behind HAProxy, with an unchanged deploy/haproxy.cfg."""

import csv

from models import Linear
from processes import DEPLOY, Launcher, Server, fetch, free_ports, program

MODELS = 18
MODEL_BYTES = 1 << 20
BUDGET = 10 << 20
HOSTS = ["127.0.0.2", "127.0.0.3", "127.0.0.4"]


class Fleet:
    def __init__(self, launcher: Launcher) -> None:
        haproxy = program("haproxy")
        self.launcher = launcher
        self.repository = launcher.folder / "models"
        self.models = [Linear(f"model-{i}", MODEL_BYTES // 4 // 64, 64).write(self.repository) for i in range(MODELS)]
        self.ports = dict(zip(["HTTP_PORT", "GRPC_PORT", "STATS_PORT"], map(str, free_ports(3)), strict=True))
        self.http, self.grpc, self.stats = (f"127.0.0.1:{port}" for port in self.ports.values())
        self.replicas = [self.start(host) for host in HOSTS]
        hosts = {f"REPLICA_{number}": host for number, host in enumerate(HOSTS, 1)}
        self.proxy = launcher.start(haproxy, "-f", DEPLOY / "haproxy.cfg", LISTEN="127.0.0.1", **self.ports, **hosts)
        self.await_up([True, True, True])

    def start(self, host: str) -> Server:
        options = "--load=first-use", "--drain-delay=3s", f"--memory-budget={BUDGET}", "--cpu-threads=1"
        http = f"{host}:{self.ports['HTTP_PORT']}"
        grpc = f"{host}:{self.ports['GRPC_PORT']}"
        return self.launcher.serve(self.repository, *options, http=http, grpc=grpc)

    def column(self, name: str) -> list[list[str]]:
        """Reads a column of the proxy's statistics: for each protocol, a value for each replica."""
        table = fetch(self.stats, "/;csv").body.decode().removeprefix("# ")
        rows = [row for row in csv.DictReader(table.splitlines()) if row["svname"].startswith("replica")]
        return [[row[name] for row in rows if row["pxname"] == f"{protocol}_replicas"] for protocol in ("http", "grpc")]

    def await_up(self, wanted: list[bool]) -> None:
        states = [["UP" if up else "DOWN" for up in wanted]] * 2
        self.proxy.wait_until(lambda: self.column("status") == states, f"sees its replicas as {states[0]}")
