"""The command lines of deploy/ start a server, with their folder, addresses and device changed to the test's."""

import json
import re
import shlex
from typing import NamedTuple

import pytest
import yaml
from clients import PROTOCOLS, Client
from models import Linear
from processes import DEPLOY, TIMEOUT, fetch


class Command(NamedTuple):
    arguments: list[str]
    probed_paths: list[str]
    # The name under which the command serves model.onnx.
    model_name: str


def dockerfile():
    line = re.search(r"^CMD (.*)", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)[1]
    return Command(json.loads(line), [], "model")


def systemd():
    unit = (DEPLOY / "vkserve.service").read_text().replace("\\\n", " ")
    line = re.search(r"^ExecStart=(.*)", unit, re.MULTILINE)[1]
    return Command(shlex.split(line)[1:], [], "model")


def probes(container):
    return [probe["httpGet"]["path"] for key, probe in container.items() if key.endswith("Probe")]


def kubernetes():
    deployment = yaml.safe_load((DEPLOY / "kubernetes" / "deployment.yaml").read_text())
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    return Command(container["args"], probes(container), "model")


def kserve():
    runtime = yaml.safe_load((DEPLOY / "kserve" / "runtime.yaml").read_text())
    service = yaml.safe_load((DEPLOY / "kserve" / "service.yaml").read_text())
    [container] = runtime["spec"]["containers"]
    model = service["spec"]["predictor"]["model"]
    name = service["metadata"]["name"]
    assert model["runtime"] == runtime["metadata"]["name"]
    paths = [*probes(container), runtime["spec"]["annotations"]["prometheus.kserve.io/path"]]
    arguments = [word.replace("{{.Name}}", name) for word in container["args"] + model["args"]]
    return Command(arguments, paths, name)


@pytest.mark.parametrize(
    ("source", "folder"), [(dockerfile, ""), (systemd, ""), (kubernetes, ""), (kserve, ""), (kserve, "resnet/1")]
)
def test_the_command_serves_and_ends_cleanly(launcher, tmp_path, source, folder):
    arguments, paths, name = source()
    linear = Linear("model").write(tmp_path / folder)
    linear.name = name
    changes = {r"(/srv|/mnt)?/models$": str(tmp_path), r"[\d.]+:\d+$": "127.0.0.1:0", r"(?<=--device=)gpu": "cpu"}
    for pattern, ours in changes.items():
        arguments = [re.sub(pattern, ours, word) for word in arguments]

    server = launcher.vkserve(*arguments)
    for path in paths:
        assert fetch(server.http, path).status == 200
    for protocol in PROTOCOLS:
        with Client(protocol, server) as client:
            client.assert_answers(linear)
    server.child.terminate()
    assert server.child.wait(TIMEOUT) == 0
