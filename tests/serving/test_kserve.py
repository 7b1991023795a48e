"""Tests with KServe's unmodified Python package. Its gRPC message names clash with Triton's, so it runs in a child."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import kserve_calls
import pytest
import yaml
from models import Linear
from processes import DEPLOY, TIMEOUT, fetch, fetch_json
from references import CASES


@pytest.fixture(scope="module")
def kserve():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        yield lambda function, *arguments: child.submit(function, *arguments).result(2 * TIMEOUT)


def states(server):
    return {model["name"]: model.get("state") for model in fetch_json(server.http, "/v2/repository/index", "")}


@pytest.mark.parametrize("form", ["binary", "plain"])
@pytest.mark.parametrize("protocol", ["http", "grpc"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_trained_models_answer_as_their_reference_engines_do(kserve, serve_trained, case, protocol, form):
    address = getattr(serve_trained(case.model), protocol)
    case.assert_matches(kserve(kserve_calls.infer, protocol, address, case.model, case.inputs(), form == "binary"))


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_health_is_understood(kserve, launcher, tmp_path, protocol):
    Linear("linear").write(tmp_path)
    address = getattr(launcher.serve(tmp_path), protocol)
    assert kserve(kserve_calls.health, protocol, address, "linear") == [True, True, True]


def test_the_grpc_stub_loads_and_unloads(kserve, launcher, tmp_path):
    Linear("linear").write(tmp_path)
    server = launcher.serve(tmp_path, "--load=request")
    for action, ready in (("Load", True), ("Unload", False)):
        assert kserve(kserve_calls.control, server.grpc, action, "linear") == ("linear", True)
        assert kserve(kserve_calls.health, "grpc", server.grpc, "linear") == [True, True, ready]
        assert (states(server)["linear"] == "READY") == ready


def test_the_calls_of_the_model_agent_load_and_unload(kserve, launcher, tmp_path):
    """The agent downloads into a repository that was empty at the start, and leaves a marker file beside the model."""
    server = launcher.serve(tmp_path, "--load=request")
    x, y = Linear("model").write(tmp_path / "late").sample()
    (tmp_path / "late" / "SUCCESS.0123abcd").write_text("{}")
    headers = {"Content-Type": "application/json"}

    assert fetch(server.http, "/v2/repository/models/late/load", "{}", headers).status == 200
    assert states(server) == {"late": "READY"}
    assert (kserve(kserve_calls.infer, "http", server.http, "late", {"x": x}, False)["y"] == y).all()
    assert fetch(server.http, "/v2/repository/models/late/unload", "{}", headers).status == 200
    assert fetch(server.http, "/v2/models/late/ready").status != 200


@pytest.mark.parametrize("file", ["runtime.yaml", "service.yaml"])
def test_the_manifests_have_only_fields_that_the_package_knows(kserve, file):
    manifest = yaml.safe_load((DEPLOY / "kserve" / file).read_text())
    assert kserve(kserve_calls.unknown_fields, manifest) == []
    manifest["spec"]["misspelt"] = 1
    assert kserve(kserve_calls.unknown_fields, manifest) == [".spec.misspelt"]
