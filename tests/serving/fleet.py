"""Three replicas behind HAProxy, with deploy/haproxy.cfg as it is."""

import csv

from models import Linear
from rig import DEPLOY, call, free_ports, program

MODELS, MODEL_BYTES, BUDGET = 18, 1 << 20, 10 << 20
HOSTS = ["127.0.0.2", "127.0.0.3", "127.0.0.4"]


class Fleet:
    def __init__(self, machine):
        haproxy = program("haproxy")
        self.machine, self.repository = machine, machine.folder / "models"
        self.models = [Linear(f"model-{i}", MODEL_BYTES // 4 // 64, 64).write(self.repository) for i in range(MODELS)]
        self.ports = dict(zip(["HTTP_PORT", "GRPC_PORT", "STATS_PORT"], map(str, free_ports(3)), strict=True))
        self.http, self.grpc, self.stats = (f"127.0.0.1:{port}" for port in self.ports.values())
        self.replicas = [self.start(host) for host in HOSTS]
        hosts = {f"REPLICA_{number}": host for number, host in enumerate(HOSTS, 1)}
        self.proxy = machine.start(haproxy, "-f", DEPLOY / "haproxy.cfg", LISTEN="127.0.0.1", **self.ports, **hosts)
        self.await_up([True, True, True])

    def start(self, host):
        options = "--load=first-use", "--drain-delay=3s", f"--memory-budget={BUDGET}", "--cpu-threads=1"
        http, grpc = (f"{host}:{self.ports[port]}" for port in ("HTTP_PORT", "GRPC_PORT"))
        return self.machine.serve(self.repository, *options, http=http, grpc=grpc)

    def column(self, name):
        """A column of the proxy's statistics: for each protocol, a value for each replica."""
        rows = list(csv.DictReader(call(self.stats, "/;csv")[1].decode().removeprefix("# ").splitlines()))
        rows = [row for row in rows if row["svname"].startswith("replica")]
        return [[row[name] for row in rows if row["pxname"] == f"{protocol}_replicas"] for protocol in ("http", "grpc")]

    def await_up(self, wanted):
        states = [["UP" if up else "DOWN" for up in wanted]] * 2
        self.proxy.until(lambda: self.column("status") == states, f"sees its replicas as {states[0]}")
