"""Triton's unmodified clients run sequences, on models whose state the server keeps."""

import queue

import numpy as np
import onnxruntime
import pytest
from clients import PROTOCOLS, Client
from models import write_onnx
from processes import TIMEOUT, wait_until
from references import copy_model
from tritonclient.utils import InferenceServerException

ADDER = """adder (float[N, 2] x, float[N, 2] sum) => (float[N, 2] total, float[N, 2] y)
    { total = Add(x, sum) y = Neg(total) }"""
CONTROLLED = """controlled (float[N, 1] start, int32[N, 1] end, bool[N, 1] ready, int64[N, 1] id, float[N, 1] x)
    => (float[N, 5] y)
    { e = Cast<to=1>(end) r = Cast<to=1>(ready) i = Cast<to=1>(id) y = Concat<axis=1>(start, e, r, i, x) }"""
CONTROLS = """max_batch_size: 4 sequence_batching { max_sequence_idle_microseconds: 60000000 control_input [
    { name: "start" control [{ kind: CONTROL_SEQUENCE_START fp32_false_true: [-1, 7] }] },
    { name: "end" control [{ kind: CONTROL_SEQUENCE_END int32_false_true: [0, 1] }] },
    { name: "ready" control [{ kind: CONTROL_SEQUENCE_READY bool_false_true: [false, true] }] },
    { name: "id" control [{ kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_INT64 }] } ] }"""
SILERO = """max_batch_size: 0 sequence_batching { max_sequence_idle_microseconds: 600000000
    state { input_name: "state" output_name: "stateN" data_type: TYPE_FP32 dims: [2, 1, 128] } }"""


def adder_config(initial="zero_data: true", idle=60_000_000, state='input_name: "sum" output_name: "total"'):
    return f"""max_batch_size: 8 sequence_batching {{ max_sequence_idle_microseconds: {idle} oldest {{}}
        state [{{ {state} data_type: TYPE_FP32 dims: [2]
            initial_state {{ name: "first" data_type: TYPE_FP32 dims: [2] {initial} }} }}] }}"""


def write(folder, graph, config, file="config.pbtxt"):
    write_onnx(folder / "1" / "model.onnx", graph)
    (folder / file).write_text(config)


def x(value):
    return {"x": np.full((1, 2), value, np.float32)}


def step(client, model, sequence, value, **flags):
    """Adds `value`, and returns the sequence's total."""
    outputs = client.infer(model, x(value), sequence_id=sequence, **flags)
    assert outputs.keys() == {"y"}
    return -outputs["y"][0, 0]


@pytest.fixture(scope="module")
def server(module_launcher):
    repository = module_launcher.folder / "models"
    write(repository / "adder", ADDER, adder_config())
    write(repository / "brief", ADDER, adder_config(idle=200_000))
    write(repository / "from-file", ADDER, adder_config('data_file: "ten"'))
    (repository / "from-file" / "initial_state").mkdir()
    np.full(2, 10, np.float32).tofile(repository / "from-file" / "initial_state" / "ten")
    write(repository / "own", ADDER, 'version = 1\nstate.sum = "total"\nmax_sequences = 2', "config.toml")
    write(repository / "controlled", CONTROLLED, CONTROLS)
    return module_launcher.serve(repository)


@pytest.fixture(params=PROTOCOLS)
def client(request, server):
    with Client(request.param, server) as client:
        yield client


@pytest.mark.parametrize("model", ["adder", "own"])
def test_sequences_with_numbers_or_names_keep_their_own_totals(client, model):
    assert step(client, model, 7, 1, sequence_start=True) == 1
    assert step(client, model, "7", 10, sequence_start=True) == 10
    assert step(client, model, 7, 2) == 3
    assert step(client, model, "7", 20, sequence_end=True) == 30
    assert step(client, model, 7, 5, sequence_start=True) == 5
    assert step(client, model, 7, 1, sequence_end=True) == 6
    with pytest.raises(InferenceServerException, match="no open sequence 7"):
        step(client, model, 7, 1)


def test_clients_see_neither_states_nor_controls(client):
    for model in ("adder", "controlled"):
        metadata = client.json("get_model_metadata", model)
        assert [[tensor["name"] for tensor in metadata[side]] for side in ("inputs", "outputs")] == [["x"], ["y"]]
    config = client.json("get_model_config", "adder")
    assert "sequence_batching" in config.get("config", config)


def test_an_initial_state_comes_from_its_file(client):
    assert step(client, "from-file", 1, 1, sequence_start=True, sequence_end=True) == 11


def test_controls_say_where_a_step_stands(client):
    one = {"x": np.ones((1, 1), np.float32)}
    for flags, expected in [({"sequence_start": True}, [7, 0]), ({}, [-1, 0]), ({"sequence_end": True}, [-1, 1])]:
        assert client.infer("controlled", one, sequence_id=42, **flags)["y"].tolist() == [[*expected, 1, 42, 1]]
    with pytest.raises(InferenceServerException, match="cannot hold the sequence's id"):
        client.infer("controlled", one, sequence_id="name", sequence_start=True)


def test_a_sequence_never_begins_again_unasked(client, server):
    with pytest.raises(InferenceServerException, match='needs a "sequence_id"'):
        client.infer("adder", x(1))
    wrong = {"x": np.ones((1, 3), np.float32)}
    with pytest.raises(InferenceServerException, match="shape"):
        client.infer("adder", wrong, sequence_id=9, sequence_start=True)
    with pytest.raises(InferenceServerException, match="no open sequence 9"):
        step(client, "adder", 9, 1)

    step(client, "adder", 9, 1, sequence_start=True)
    with pytest.raises(InferenceServerException, match="shape"):
        client.infer("adder", wrong, sequence_id=9)
    assert step(client, "adder", 9, 1, sequence_end=True) == 2

    step(client, "brief", 9, 1, sequence_start=True)
    wait_until(lambda: not any(model["sequences"] for model in server.status()["models"]), "the sequence ends")
    with pytest.raises(InferenceServerException, match="been idle for too long"):
        step(client, "brief", 9, 1)


def test_a_sequence_finishes_on_its_version_during_a_swap(launcher, tmp_path):
    write(tmp_path / "m", ADDER, adder_config())
    server = launcher.serve(tmp_path, "--watch=50ms")
    with Client("grpc", server) as client:
        assert step(client, "m", 1, 1, sequence_start=True) == 1
        write_onnx(tmp_path / "m" / "2" / "model.onnx", ADDER.replace("Add", "Sub"))
        wait_until(lambda: client.json("get_model_metadata", "m")["versions"] == ["2"], "the new version serves")
        for sequence, value, flags in [(1, 1, {}), (2, 1, {"sequence_start": True}), (1, 5, {"sequence_end": True})]:
            result = client.raw.infer("m", client.inputs(x(value)), sequence_id=sequence, **flags)
            assert result.get_response().model_version == str(sequence)
        assert result.as_numpy("y")[0, 0] == -7


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (adder_config(state='input_name: "s" output_name: "total"'), 'no input "s"'),
        (adder_config(state='input_name: "sum"'), "`output_name` is missing"),
        (adder_config('data_file: "../config.pbtxt"'), "outside the model's folder"),
        (adder_config('data_file: "absent"'), "absent"),
        (adder_config().replace("dims: [2]", "dims: [3]"), r"has shape \[1,3\]"),
        ('sequence_batching { control_input { name: "sum" control { int32_false_true: [0, 1] } } }', "has type i32"),
        ('sequence_batching { control_input { name: "sum" control { fp32_false_true: 1 } } }', "give two values"),
    ],
)
def test_a_wrong_configuration_fails_the_load_by_name(launcher, tmp_path, config, cause):
    write(tmp_path / "m", ADDER, config)
    server = launcher.serve(tmp_path, "--load=request")
    with Client("http", server) as client, pytest.raises(InferenceServerException, match=cause):
        client.raw.load_model("m")


def test_a_thousand_silero_streams_equal_their_solo_runs(launcher, tmp_path):
    streams, chunks = 1000, 3
    copy_model("silero", tmp_path)
    (tmp_path / "silero" / "config.pbtxt").write_text(SILERO)
    server = launcher.serve(tmp_path, "--load=first-use")
    sound = np.random.default_rng(0).normal(0, 0.2, (chunks, streams, 576)).astype(np.float32)
    sound *= np.sin(np.arange(576) * np.linspace(0.01, 0.5, streams)[:, None], dtype=np.float32)

    answers = queue.Queue()
    with Client("grpc", server) as client:
        client.raw.start_stream(lambda result, error: answers.put((result, error)))
        for chunk, stream in np.ndindex(chunks, streams):
            inputs = client.inputs({"input": sound[chunk, stream, None], "sr": np.array([16000])})
            flags = {"sequence_start": chunk == 0, "sequence_end": chunk == chunks - 1}
            client.raw.async_stream_infer("silero", inputs, sequence_id=stream + 1, **flags)
        results = [answers.get(timeout=TIMEOUT) for _ in range(chunks * streams)]
        client.raw.stop_stream()
    assert [error for _, error in results if error] == []
    actual = np.reshape([result.as_numpy("output") for result, _ in results], (chunks, streams))

    session = onnxruntime.InferenceSession(tmp_path / "silero" / "1" / "model.onnx")
    state = np.zeros((2, streams, 128), np.float32)
    for chunk in range(chunks):
        expected, state = session.run(None, {"input": sound[chunk], "state": state, "sr": np.array(16000)})
        np.testing.assert_allclose(actual[chunk], expected[:, 0], rtol=1e-3, atol=1e-5)
