"""Tests with Triton's unmodified Python clients, over HTTP and gRPC."""

import json

import grpc
import numpy as np
import pytest
from clients import PROTOCOLS, Client
from grpc_health.v1 import health_pb2, health_pb2_grpc
from models import Linear, write_onnx
from processes import TIMEOUT, run, vkserve_binary
from references import CASES, CONVOLUTIONAL, TRANSFORMER, copy_model
from tritonclient.utils import InferenceServerException


@pytest.fixture(scope="module")
def server(module_launcher):
    repository = module_launcher.folder / "models"
    write_onnx(
        repository / "two-outputs.onnx", "two (float[N] x) => (float[N] a, float[N] b) { a = Neg(x) b = Abs(x) }"
    )
    Linear("linear").write(repository)
    (repository / "labels.txt").write_text("ant\nbee\ncat\ndog\n")
    (repository / "linear.toml").write_text('version = 1\nlabels = "labels.txt"\n')
    return module_launcher.serve(repository)


@pytest.fixture(params=PROTOCOLS)
def client(request, server):
    with Client(request.param, server) as client:
        yield client


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_trained_models_answer_as_their_reference_engines_do(serve_trained, case, protocol):
    with Client(protocol, serve_trained(case.model)) as client:
        case.assert_matches(client.infer(case.model, case.inputs()))


@pytest.mark.parametrize("case", [CONVOLUTIONAL, TRANSFORMER], ids=str)
def test_a_trained_model_answers_from_a_vulkan_device(launcher, tmp_path, case):
    devices = json.loads(run(vkserve_binary(), "devices", "--json"))["devices"]
    device = next(each["id"] for each in devices if each["usable"])
    if device == "cpu":
        pytest.skip("needs a Vulkan device")
    copy_model(case.model, tmp_path)
    server = launcher.serve(tmp_path, device=device)
    for protocol in PROTOCOLS:
        with Client(protocol, server) as client:
            case.assert_matches(client.infer(case.model, case.inputs()))
    assert server.status()["models"][0]["device"] == device


def test_tensors_may_travel_as_json(serve_trained):
    case = TRANSFORMER
    with Client("http", serve_trained(case.model)) as client:
        outputs = [client.api.InferRequestedOutput(name, binary_data=False) for name in case.outputs()]
        inputs = client.inputs(case.inputs(), binary_data=False)
        result = client.raw.infer(case.model, inputs, outputs=outputs)
        assert all("data" in output for output in result.get_response()["outputs"])
        case.assert_matches(client.arrays(result))


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_messages_may_be_compressed(client, algorithm):
    names = [f"{side}_compression_algorithm" for side in ("request", "response")]
    client.assert_answers(
        Linear("linear"), 500, **dict.fromkeys(names if client.is_http else ["compression_algorithm"], algorithm)
    )


def test_a_message_may_exceed_the_usual_four_megabytes(client):
    client.assert_answers(Linear("linear"), 70_000)


def test_a_request_may_have_a_version_a_priority_and_a_timeout(client):
    client.assert_answers(Linear("linear"), model_version="1", priority=1, timeout=TIMEOUT * 10**6)


def test_the_answer_carries_the_id_of_its_request(client):
    inputs = client.inputs({"x": Linear("linear").sample()[0]})
    response = client.raw.infer("linear", inputs, request_id="mine").get_response()
    assert (response["id"] if client.is_http else response.id) == "mine"


def test_only_the_outputs_that_were_asked_for_come_back(client):
    outputs = [client.api.InferRequestedOutput("b")]
    assert list(client.infer("two-outputs", {"x": np.ones(3, np.float32)}, outputs=outputs)) == ["b"]


def test_classification_gives_the_best_scores_with_their_labels(client):
    x, y = Linear("linear").sample(3)
    best = client.infer("linear", {"x": x}, outputs=[client.api.InferRequestedOutput("y", class_count=2)])["y"]
    assert best.shape == (3, 2)
    for scores, classes in zip(y, best, strict=True):
        for want, text in zip(np.sort(scores)[::-1], classes, strict=False):
            score, index, label = text.decode().split(":")
            assert (float(score), scores[int(index)], label) == (want, want, ["ant", "bee", "cat", "dog"][int(index)])


def test_the_server_and_its_models_describe_themselves(client):
    assert client.raw.is_server_live() and client.raw.is_server_ready() and client.raw.is_model_ready("linear")
    assert not client.raw.is_model_ready("absent")
    assert {"classification", "model_repository", "statistics"} <= set(client.json("get_server_metadata")["extensions"])

    [x] = client.json("get_model_metadata", "linear")["inputs"]
    assert (x["name"], x["datatype"], [int(size) for size in x["shape"]]) == ("x", "FP32", [-1, 16])
    config = client.json("get_model_config", "linear")
    config = config if client.is_http else config["config"]
    [x] = config["input"]
    assert (config["max_batch_size"], x["data_type"], [int(size) for size in x["dims"]]) == (32, "TYPE_FP32", [16])


def test_statistics_count_requests_and_rows(client):
    def counts():
        [stats] = client.json("get_inference_statistics", "linear")["model_stats"]
        return np.array([stats["inference_stats"]["success"].get("count", 0), stats.get("inference_count", 0)], int)

    before = counts()
    client.assert_answers(Linear("linear"), 3)
    assert list(counts() - before) == [1, 3]


@pytest.mark.parametrize(
    ("model", "inputs", "statuses", "cause"),
    [
        ("absent", {"x": np.zeros((1, 16), np.float32)}, ["404", "StatusCode.NOT_FOUND"], "absent"),
        ("linear", {"wrong": np.zeros((1, 16), np.float32)}, ["400", "StatusCode.INVALID_ARGUMENT"], "wrong"),
        ("linear", {"x": np.zeros((1, 17), np.float32)}, ["400", "StatusCode.INVALID_ARGUMENT"], "17"),
        ("linear", {"x": np.zeros((1, 16), np.int32)}, ["400", "StatusCode.INVALID_ARGUMENT"], "(?i)i(nt)?32"),
    ],
)
def test_a_bad_request_is_told_its_cause(client, model, inputs, statuses, cause):
    with pytest.raises(InferenceServerException, match=cause) as error:
        client.infer(model, inputs)
    assert error.value.status() in statuses


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_models_are_listed_loaded_and_unloaded(launcher, tmp_path, protocol):
    linear = Linear("linear").write(tmp_path)
    Linear("model").write(tmp_path / "versioned" / "1")
    (tmp_path / "broken.onnx").write_text("<html>")
    with Client(protocol, launcher.serve(tmp_path, "--load=request")) as client:

        def ready():
            return [name for name, state in client.states().items() if state == "READY"]

        assert client.states().keys() == {"broken", "linear", "versioned"}
        with pytest.raises(InferenceServerException, match="broken"):
            client.raw.load_model("broken")
        assert ready() == []

        client.raw.load_model("linear")
        assert ready() == ["linear"]
        client.assert_answers(linear)

        client.raw.unload_model("linear")
        assert ready() == [] and not client.raw.is_model_ready("linear")
        with pytest.raises(InferenceServerException, match="linear"):
            client.assert_answers(linear)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_token_guards_all_but_health(launcher, tmp_path, protocol):
    linear = Linear("linear").write(tmp_path)
    with Client(protocol, launcher.serve(tmp_path, VKSERVE_TOKEN="sesame")) as client:
        assert client.raw.is_server_ready()
        client.assert_answers(linear, headers={"authorization": "Bearer sesame"})
        with pytest.raises(InferenceServerException, match="401|UNAUTHENTICATED"):
            client.assert_answers(linear)


@pytest.mark.parametrize("service", ["", "inference.GRPCInferenceService", "liveness"])
def test_the_standard_health_client_is_answered(server, service):
    with grpc.insecure_channel(server.grpc) as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service), TIMEOUT)
    assert answer.status == health_pb2.HealthCheckResponse.SERVING
