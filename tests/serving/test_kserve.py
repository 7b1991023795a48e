"""KServe's own Python package, unmodified. Its gRPC messages have the names of Triton's, so it runs in a child."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import kserve_calls
import pytest
import yaml
from models import CASES, Linear, assert_right, tensors, write_real
from rig import DEPLOY, PATIENCE, call, call_json


@pytest.fixture(scope="module")
def kserve():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        yield lambda function, *arguments: child.submit(function, *arguments).result(2 * PATIENCE)


@pytest.fixture(scope="module")
def server(module_machine):
    write_real(module_machine.folder / "models")
    return module_machine.serve(module_machine.folder / "models")


def states(server):
    return {model["name"]: model.get("state") for model in call_json(server.http, "/v2/repository/index", "")}


@pytest.mark.parametrize("form", ["binary", "plain"])
@pytest.mark.parametrize("protocol", ["http", "grpc"])
@pytest.mark.parametrize(("model", "case"), CASES)
def test_real_models_answer_as_their_reference_engines_do(kserve, server, model, case, protocol, form):
    inputs = tensors(model, case, "inputs")
    outputs = kserve(kserve_calls.infer, protocol, getattr(server, protocol), model, inputs, form == "binary")
    assert_right(model, case, outputs)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_health_is_understood(kserve, server, protocol):
    assert kserve(kserve_calls.health, protocol, getattr(server, protocol), "minilm") == [True, True, True]


def test_its_grpc_stub_loads_and_unloads(kserve, machine, tmp_path):
    Linear("linear").write(tmp_path)
    server = machine.serve(tmp_path, "--load=request")
    for action, ready in (("Load", True), ("Unload", False)):
        assert kserve(kserve_calls.control, server.grpc, action, "linear") == ("linear", True)
        assert kserve(kserve_calls.health, "grpc", server.grpc, "linear") == [True, True, ready]
        assert (states(server)["linear"] == "READY") == ready


def test_the_calls_of_its_model_agent_load_and_unload(kserve, machine, tmp_path):
    """The agent downloads into a repository that was empty at the start, and leaves a mark beside the model."""
    server = machine.serve(tmp_path, "--load=request")
    x, y = Linear("model").write(tmp_path / "late").case()
    (tmp_path / "late" / "SUCCESS.0123abcd").write_text("{}")
    headers = {"Content-Type": "application/json"}

    assert call(server.http, "/v2/repository/models/late/load", "{}", headers)[0] == 200
    assert states(server) == {"late": "READY"}
    assert (kserve(kserve_calls.infer, "http", server.http, "late", {"x": x}, False)["y"] == y).all()
    assert call(server.http, "/v2/repository/models/late/unload", "{}", headers)[0] == 200
    assert call(server.http, "/v2/models/late/ready")[0] != 200


@pytest.mark.parametrize("file", ["runtime.yaml", "service.yaml"])
def test_the_manifests_have_only_fields_that_its_package_knows(kserve, file):
    manifest = yaml.safe_load((DEPLOY / "kserve" / file).read_text())
    assert kserve(kserve_calls.unknown_fields, manifest) == []
    manifest["spec"]["misspelt"] = 1
    assert kserve(kserve_calls.unknown_fields, manifest) == [".spec.misspelt"]
