"""Small models that the tests write for themselves, with exact answers."""

from pathlib import Path
from typing import Self

import numpy as np
import onnx
from numpy.typing import NDArray

Array = NDArray[np.float32]


def write_onnx(path: Path, graph: str, **weights: Array) -> None:
    """Writes a model whose `graph` is in ONNX's text format."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)


class Linear:
    """`y = x @ w` in small whole numbers. The name seeds `w`, so answers are exact and differ between models."""

    def __init__(self, name: str, inputs: int = 16, outputs: int = 4) -> None:
        self.name = name
        self.random = np.random.default_rng(list(name.encode()))
        self.weights = self.random_array(inputs, outputs)

    def random_array(self, *shape: int) -> Array:
        return self.random.integers(-4, 5, shape).astype(np.float32)

    def sample(self, rows: int = 1) -> tuple[Array, Array]:
        """Returns a new input, and the output for it."""
        x = self.random_array(rows, len(self.weights))
        return x, x @ self.weights

    def write(self, repository: Path) -> Self:
        inputs, outputs = self.weights.shape
        graph = f"linear (float[N, {inputs}] x) => (float[N, {outputs}] y) {{ y = MatMul(x, w) }}"
        write_onnx(repository / f"{self.name}.onnx", graph, w=self.weights)
        return self
