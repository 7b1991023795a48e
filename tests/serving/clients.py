"""Gives one interface to tritonclient's HTTP and gRPC clients, which differ in small ways."""

import queue
from typing import Any, Self

import numpy as np
import tritonclient.grpc
import tritonclient.http
from models import Linear
from processes import TIMEOUT
from references import Tensors
from tritonclient.utils import np_to_triton_dtype

PROTOCOLS = ["http", "grpc"]


class Client:
    def __init__(self, protocol: str, server: Any) -> None:
        """`server` has the addresses `http` and `grpc`."""
        self.is_http = protocol == "http"
        self.api = tritonclient.http if self.is_http else tritonclient.grpc
        options = {"connection_timeout": TIMEOUT, "network_timeout": TIMEOUT} if self.is_http else {}
        self.raw = self.api.InferenceServerClient(getattr(server, protocol), **options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.raw.close()

    def json(self, method: str, *arguments: str) -> Any:
        return getattr(self.raw, method)(*arguments, **({} if self.is_http else {"as_json": True}))

    def states(self) -> dict[str, str | None]:
        index = self.json("get_model_repository_index")
        return {model["name"]: model.get("state") for model in (index if self.is_http else index["models"])}

    def inputs(self, arrays: Tensors, **form: bool) -> list[Any]:
        inputs = [self.api.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)) for name, x in arrays.items()]
        for tensor, array in zip(inputs, arrays.values(), strict=True):
            tensor.set_data_from_numpy(array, **form)
        return inputs

    def arrays(self, result: Any) -> Tensors:
        response = result.get_response() if self.is_http else result.get_response(as_json=True)
        return {output["name"]: result.as_numpy(output["name"]) for output in response["outputs"]}

    def infer(self, model: str, arrays: Tensors, **options: Any) -> Tensors:
        deadline = {} if self.is_http else {"client_timeout": TIMEOUT}
        return self.arrays(self.raw.infer(model, self.inputs(arrays), **deadline, **options))

    def assert_answers_on_a_stream(self, linears: list[Linear]) -> None:
        """Asks each model in turn over one gRPC stream."""
        answers = queue.Queue()
        self.raw.start_stream(lambda result, error: answers.put((result, error)))
        for linear in linears:
            x, y = linear.sample()
            self.raw.async_stream_infer(linear.name, self.inputs({"x": x}))
            result, error = answers.get(timeout=TIMEOUT)
            assert error is None, error
            np.testing.assert_array_equal(result.as_numpy("y"), y, strict=True)
        self.raw.stop_stream()

    def assert_answers(self, linear: Linear, rows: int = 1, **options: Any) -> None:
        """Sends a new input to a `Linear` model, which must give the exact answer."""
        x, y = linear.sample(rows)
        np.testing.assert_array_equal(self.infer(linear.name, {"x": x}, **options)["y"], y, strict=True)
