"""What test_kserve.py does in its child. Only there is `kserve` imported."""

import asyncio
import functools
import re
from contextlib import asynccontextmanager

from rig import PATIENCE


@asynccontextmanager
async def connect(protocol, address):
    """Gives a way to call a method of either client."""
    import kserve

    if protocol == "http":
        async with kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2", timeout=PATIENCE)) as client:
            yield lambda method, *arguments: getattr(client, method)(f"http://{address}", *arguments)
    else:
        async with kserve.InferenceGRPCClient(address, timeout=PATIENCE) as client:
            yield lambda method, *arguments: getattr(client, method)(*arguments)


def blocking(function):
    @functools.wraps(function)
    def wait(*arguments):
        try:
            return asyncio.run(function(*arguments))
        except Exception as error:
            # The clients' own errors do not survive the way to the parent.
            raise AssertionError(repr(error)) from error

    return wait


@blocking
async def infer(protocol, address, model, arrays, binary):
    from kserve import InferInput, InferRequest
    from kserve.utils.numpy_codec import from_np_dtype

    inputs = [InferInput(name, list(array.shape), from_np_dtype(array.dtype)) for name, array in arrays.items()]
    for tensor, array in zip(inputs, arrays.values(), strict=True):
        tensor.set_data_from_numpy(array, binary_data=binary)
    request = InferRequest(model, inputs, parameters={"binary_data_output": binary} if protocol == "http" else None)
    async with connect(protocol, address) as call:
        response = await call("infer", request, *([model] if protocol == "http" else []))
    return {output.name: output.as_numpy() for output in response.outputs}


@blocking
async def health(protocol, address, model):
    async with connect(protocol, address) as call:
        return [await call("is_server_live"), await call("is_server_ready"), await call("is_model_ready", model)]


@blocking
async def control(address, action, model):
    """Its clients have no call for this, but its stub has, with other fields than Triton's."""
    import grpc
    from kserve.protocol.grpc import grpc_predict_v2_pb2, grpc_predict_v2_pb2_grpc

    request = getattr(grpc_predict_v2_pb2, f"RepositoryModel{action}Request")(model_name=model)
    async with grpc.aio.insecure_channel(address) as channel:
        stub = grpc_predict_v2_pb2_grpc.GRPCInferenceServiceStub(channel)
        response = await getattr(stub, f"RepositoryModel{action}")(request, timeout=PATIENCE)
    return response.model_name, getattr(response, f"is{action}ed")


def unknown_fields(manifest):
    """Walks the classes that KServe and Kubernetes generate from their schemas."""
    import kserve.models
    import kubernetes.client

    def walk(value, kind, path):
        if isinstance(value, list):
            for item in value:
                yield from walk(item, re.fullmatch(r"(?i)list\[(.*)]", kind)[1], path)
        elif isinstance(value, dict) and not kind.lower().startswith("dict"):
            model = getattr(kserve.models, kind, None) or getattr(kubernetes.client, kind)
            fields = {model.attribute_map[name]: kind for name, kind in model.openapi_types.items()}
            for key, item in value.items():
                yield from walk(item, fields[key], f"{path}.{key}") if key in fields else [f"{path}.{key}"]

    return list(walk(manifest, manifest["apiVersion"].split("/")[1].capitalize() + manifest["kind"], ""))
