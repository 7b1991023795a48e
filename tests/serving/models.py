"""The models that the tests serve, and their right answers."""

import os
import shutil
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import onnx
import pytest

# A fixture of tests/fixtures, and those of its cases that are quick on a CPU.
REAL = {
    "minilm": ["batch1-length11", "batch3-length11"],
    "ultraface": ["batch1"],
    "ncnn-nanodet": ["1x96x128", "3x64x64"],
}
CASES = [(model, case) for model, cases in REAL.items() for case in cases]


def fixture(name):
    folder = Path(os.environ.get("VKSERVE_FIXTURES") or pytest.skip("the fixtures are made by tests/run")) / name
    return folder if folder.exists() else pytest.skip(f"{folder} is missing")


def write_real(repository):
    """In Triton's layout."""
    for name in REAL:
        (repository / name / "1").mkdir(parents=True)
        for file in fixture(name).glob("model.*"):
            shutil.copy(file, repository / name / "1")


def tensors(model, case, side):
    return {unquote(file.stem): np.load(file) for file in (fixture(model) / case / side).iterdir()}


def assert_right(model, case, outputs):
    """As close to the reference engine as tests/models demands of f32."""
    expected = tensors(model, case, "outputs")
    assert outputs.keys() == expected.keys()
    for name, want in expected.items():
        assert (outputs[name].shape, outputs[name].dtype) == (want.shape, want.dtype)
        assert np.linalg.norm(outputs[name] - want) <= 1e-4 * np.linalg.norm(want), name


class Linear:
    """`y = x @ w` in small whole numbers, so that its answers are exact and differ from every other model's."""

    def __init__(self, name, inputs=16, outputs=4):
        self.name, self.random = name, np.random.default_rng(list(name.encode()))
        self.weights = self.numbers(inputs, outputs)

    def numbers(self, *shape):
        return self.random.integers(-4, 5, shape).astype(np.float32)

    def case(self, rows=1):
        x = self.numbers(rows, len(self.weights))
        return x, x @ self.weights

    def write(self, repository):
        inputs, outputs = self.weights.shape
        model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17]>
            linear (float[N, {inputs}] x) => (float[N, {outputs}] y) {{ y = MatMul(x, w) }}""")
        model.graph.initializer.append(onnx.numpy_helper.from_array(self.weights, "w"))
        repository.mkdir(parents=True, exist_ok=True)
        onnx.save(model, repository / f"{self.name}.onnx")
        return self
