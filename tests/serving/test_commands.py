"""The command lines of deploy/ start a server, with their folder, addresses and device changed to the test's."""

import json
import re
import shlex

import pytest
import yaml
from clients import PROTOCOLS, Client
from models import Linear
from rig import DEPLOY, PATIENCE, call

# Each gives its arguments, the paths that it probes, and the name under which it serves model.onnx.


def dockerfile():
    return json.loads(re.search(r"^CMD (.*)", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)[1]), [], "model"


def systemd():
    unit = (DEPLOY / "vkserve.service").read_text().replace("\\\n", " ")
    return shlex.split(re.search(r"^ExecStart=(.*)", unit, re.MULTILINE)[1])[1:], [], "model"


def probes(container):
    return [probe["httpGet"]["path"] for key, probe in container.items() if key.endswith("Probe")]


def kubernetes():
    deployment = yaml.safe_load((DEPLOY / "kubernetes" / "deployment.yaml").read_text())
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    return container["args"], probes(container), "model"


def kserve():
    runtime, service = (
        yaml.safe_load((DEPLOY / "kserve" / f"{file}.yaml").read_text()) for file in ("runtime", "service")
    )
    [container], model, name = (
        runtime["spec"]["containers"],
        service["spec"]["predictor"]["model"],
        service["metadata"]["name"],
    )
    assert model["runtime"] == runtime["metadata"]["name"]
    paths = [*probes(container), runtime["spec"]["annotations"]["prometheus.kserve.io/path"]]
    return [word.replace("{{.Name}}", name) for word in container["args"] + model["args"]], paths, name


@pytest.mark.parametrize(
    ("source", "folder"), [(dockerfile, ""), (systemd, ""), (kubernetes, ""), (kserve, ""), (kserve, "resnet/1")]
)
def test_the_command_serves_and_ends_cleanly(machine, tmp_path, source, folder):
    arguments, paths, name = source()
    linear = Linear("model").write(tmp_path / folder)
    linear.name = name
    changes = {r"(/srv|/mnt)?/models$": str(tmp_path), r"[\d.]+:\d+$": "127.0.0.1:0", r"(?<=--device=)gpu": "cpu"}
    for pattern, ours in changes.items():
        arguments = [re.sub(pattern, ours, word) for word in arguments]

    server = machine.vkserve(*arguments)
    for path in paths:
        assert call(server.http, path)[0] == 200
    for protocol in PROTOCOLS:
        with Client(protocol, server) as client:
            client.check(linear)
    server.child.terminate()
    assert server.child.wait(PATIENCE) == 0
