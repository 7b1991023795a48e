"""Triton's unmodified clients call ensembles, and chains that a config.toml describes."""

import json

import numpy as np
import pytest
from clients import PROTOCOLS, Client
from models import Linear, write_onnx
from processes import wait_until
from tritonclient.utils import InferenceServerException

FIRST = Linear("first", 16, 8)
SECOND = Linear("second", 8, 4)


def ensemble(*steps, outputs=("y",), width=16):
    """Each step is a model with the chain's names for its `x` and its `y`."""
    texts = [
        f'{{ model_name: "{model}" model_version: -1 input_map {{ key: "x" value: "{source}" }} '
        f'output_map {{ key: "y" value: "{result}" }} }}'
        for model, source, result in steps
    ]
    listed = " ".join(f'output {{ name: "{name}" data_type: TYPE_FP32 dims: [-1] }}' for name in outputs)
    return f"""platform: "ensemble" max_batch_size: 8 input {{ name: "x" data_type: TYPE_FP32 dims: [{width}] }}
        {listed} ensemble_scheduling {{ step [{", ".join(texts)}] }}"""


def write(folder, config, file="config.pbtxt"):
    (folder / "1").mkdir(parents=True, exist_ok=True)
    (folder / file).write_text(config)


@pytest.fixture
def repository(tmp_path):
    for linear in (FIRST, SECOND):
        linear.write(tmp_path)
    write(tmp_path / "both", ensemble(("second", "t", "y"), ("first", "x", "t"), outputs=("y", "t")))
    return tmp_path


def assert_answers(client, model):
    x, hidden = FIRST.sample(3)
    outputs = client.infer(model, {"x": x})
    np.testing.assert_array_equal(outputs["y"], hidden @ SECOND.weights, strict=True)
    return outputs.keys()


@pytest.mark.parametrize("loading", ["start", "first-use"])
def test_ensembles_load_their_models_and_answer(launcher, repository, loading):
    write(repository / "a-nested", ensemble(("both", "x", "y")))
    steps = [("first", "x", "t"), ("second", "t", "y")]
    tables = [f'[[step]]\nmodel = "{model}"\ninputs.x = "{x}"\noutputs.y = "{y}"' for model, x, y in steps]
    write(repository / "own", "\n".join(["version = 1", *tables]), "config.toml")
    server = launcher.serve(repository, f"--load={loading}")
    for protocol in PROTOCOLS:
        with Client(protocol, server) as client:
            assert assert_answers(client, "a-nested") == {"y"}
            assert assert_answers(client, "both") == {"y", "t"}
            assert assert_answers(client, "own") == {"y"}
            assert set(client.states().values()) == {"READY"}
            assert client.raw.is_server_ready()
            assert [int(size) for size in client.json("get_model_metadata", "both")["outputs"][0]["shape"]] == [-1, 4]
    assert [model["warnings"] for model in server.status()["models"] if model.get("warnings")] == []


def test_a_step_sees_its_model_in_the_shapes_of_that_models_configuration(launcher, tmp_path):
    write_onnx(tmp_path / "flip" / "1" / "model.onnx", "flip (float[N] x) => (float[N] y) { y = Neg(x) }")
    tensor = "data_type: TYPE_FP32 dims: [1] reshape { shape: [] }"
    write(tmp_path / "flip", f'max_batch_size: 8 input {{ name: "x" {tensor} }} output {{ name: "y" {tensor} }}')
    write(tmp_path / "chain", ensemble(("flip", "x", "y"), width=1))
    with Client("http", launcher.serve(tmp_path)) as client:
        assert client.infer("chain", {"x": np.array([[1], [2]], np.float32)})["y"].tolist() == [[-1], [-2]]


def test_a_load_may_give_the_steps_as_json(launcher, repository):
    step = {"model_name": "both", "input_map": {"x": "x"}, "output_map": {"y": "y"}}
    config = {"platform": "ensemble", "input": [{"name": "x"}], "ensemble_scheduling": {"step": [step]}}
    write(repository / "given", "")
    with Client("http", launcher.serve(repository, "--load=request")) as client:
        client.raw.load_model("given", config=json.dumps(config))
        assert assert_answers(client, "given") == {"y"}
        client.raw.unload_model("second")
        with pytest.raises(InferenceServerException, match='no model "second" is loaded'):
            assert_answers(client, "given")


def test_wrong_ensembles_fail_by_name_and_hold_up_no_other(launcher, repository):
    wrong = {
        "absent": (ensemble(("third", "x", "y")), 'its step "third": there is no such model'),
        "mismatch": (ensemble(("first", "x", "t"), ("first", "t", "y")), r"it takes t: f32\[N,16\], but the chain has"),
        "typo": (ensemble(("first", "x", "t"), ("second", "u", "y")), "a step reads u"),
        "unknown-output": (ensemble(("first", "x", "z")), 'no tensor "y"'),
        "itself": (ensemble(("itself", "x", "y")), "form a cycle"),
        "ping": (ensemble(("pong", "x", "y")), "form a cycle"),
        "pong": (ensemble(("ping", "x", "y")), "form a cycle"),
    }
    for name, (config, _) in wrong.items():
        write(repository / name, config)
    with Client("http", launcher.serve(repository)) as client:
        assert_answers(client, "both")
        for name, (_, cause) in wrong.items():
            with pytest.raises(InferenceServerException, match=cause):
                assert_answers(client, name)


def test_a_watched_ensemble_loads_once_its_missing_model_has_come(launcher, repository):
    (repository / "second.onnx").unlink()
    with Client("http", launcher.serve(repository, "--watch=50ms")) as client:
        assert client.states()["both"] == "UNAVAILABLE"
        SECOND.write(repository)
        wait_until(lambda: client.states()["both"] == "READY", "the ensemble loads")
        assert_answers(client, "both")
