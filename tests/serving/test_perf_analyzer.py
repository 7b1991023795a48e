"""NVIDIA's load generator finds out what a model takes, drives it and reads the server's statistics."""

import csv

import pytest
from models import Linear
from processes import program, run


@pytest.mark.parametrize("protocol", ["http", "grpc"])
@pytest.mark.parametrize("options", [["--concurrency-range=4"], ["--async", "-b", "3"]], ids=["callers", "batches"])
def test_perf_analyzer_completes(launcher, tmp_path, protocol, options):
    perf_analyzer = program("perf_analyzer")
    Linear("linear").write(tmp_path / "models")
    server = launcher.serve(tmp_path / "models")
    # A window is a number of requests, and any three windows meet the margin, whatever the machine's speed.
    windows = ["--measurement-mode=count_windows", "--measurement-request-count=20", "--stability-percentage=100000"]
    target = ["-i", protocol, "-u", getattr(server, protocol), "-m", "linear"]
    output = run(perf_analyzer, *target, *options, *windows, "-f", tmp_path / "report.csv")

    [report] = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    assert float(report["Inferences/Second"]) > 0 and "Server Queue" in report, output
    requests = server.status()["models"][0]["requests"]
    assert requests["succeeded"] >= 60 and requests["invalid"] == requests["failed"] == 0
