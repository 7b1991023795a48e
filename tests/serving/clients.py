"""One face for tritonclient's HTTP and gRPC clients, which differ in small ways."""

import queue

import numpy as np
import tritonclient.grpc
import tritonclient.http
from rig import PATIENCE
from tritonclient.utils import np_to_triton_dtype

PROTOCOLS = ["http", "grpc"]


class Client:
    def __init__(self, protocol, server):
        self.http = protocol == "http"
        self.api = tritonclient.http if self.http else tritonclient.grpc
        options = {"connection_timeout": PATIENCE, "network_timeout": PATIENCE} if self.http else {}
        self.raw = self.api.InferenceServerClient(getattr(server, protocol), **options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.raw.close()

    def json(self, method, *arguments):
        return getattr(self.raw, method)(*arguments, **({} if self.http else {"as_json": True}))

    def states(self):
        index = self.json("get_model_repository_index")
        return {model["name"]: model.get("state") for model in (index if self.http else index["models"])}

    def inputs(self, arrays, **form):
        inputs = [self.api.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)) for name, x in arrays.items()]
        for tensor, array in zip(inputs, arrays.values(), strict=True):
            tensor.set_data_from_numpy(array, **form)
        return inputs

    def arrays(self, result):
        response = result.get_response() if self.http else result.get_response(as_json=True)
        return {output["name"]: result.as_numpy(output["name"]) for output in response["outputs"]}

    def infer(self, model, arrays, **options):
        deadline = {} if self.http else {"client_timeout": PATIENCE}
        return self.arrays(self.raw.infer(model, self.inputs(arrays), **deadline, **options))

    def check_stream(self, linears):
        """Over one gRPC stream, each request after the last one's answer."""
        answers = queue.Queue()
        self.raw.start_stream(lambda result, error: answers.put((result, error)))
        for linear in linears:
            x, y = linear.case()
            self.raw.async_stream_infer(linear.name, self.inputs({"x": x}))
            result, error = answers.get(timeout=PATIENCE)
            assert error is None, error
            np.testing.assert_array_equal(result.as_numpy("y"), y, strict=True)
        self.raw.stop_stream()

    def check(self, linear, rows=1, **options):
        """Asks a `Linear` model, which must give the right answer."""
        x, y = linear.case(rows)
        np.testing.assert_array_equal(self.infer(linear.name, {"x": x}, **options)["y"], y, strict=True)
