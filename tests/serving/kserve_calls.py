"""The calls that test_kserve.py makes in a child process. Only that process imports `kserve`."""

import asyncio
import functools
import re
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from typing import Any

from processes import TIMEOUT


@asynccontextmanager
async def connect(protocol: str, address: str) -> AsyncIterator[Callable[..., Any]]:
    """Gives a function that calls a method of either client by name."""
    import kserve

    if protocol == "http":
        async with kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2", timeout=TIMEOUT)) as client:
            yield lambda method, *arguments: getattr(client, method)(f"http://{address}", *arguments)
    else:
        async with kserve.InferenceGRPCClient(address, timeout=TIMEOUT) as client:
            yield lambda method, *arguments: getattr(client, method)(*arguments)


def blocking(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wait(*arguments: Any) -> Any:
        try:
            return asyncio.run(function(*arguments))
        except Exception as error:
            # The clients' own errors cannot be pickled for the parent.
            raise AssertionError(repr(error)) from error

    return wait


@blocking
async def infer(protocol: str, address: str, model: str, arrays: dict[str, Any], binary: bool) -> dict[str, Any]:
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
async def health(protocol: str, address: str, model: str) -> list[bool]:
    async with connect(protocol, address) as call:
        return [await call("is_server_live"), await call("is_server_ready"), await call("is_model_ready", model)]


@blocking
async def control(address: str, action: str, model: str) -> tuple[str, bool]:
    """Loads or unloads a model. Only KServe's gRPC stub has this call, whose fields differ from Triton's."""
    import grpc
    from kserve.protocol.grpc import grpc_predict_v2_pb2, grpc_predict_v2_pb2_grpc

    request = getattr(grpc_predict_v2_pb2, f"RepositoryModel{action}Request")(model_name=model)
    async with grpc.aio.insecure_channel(address) as channel:
        stub = grpc_predict_v2_pb2_grpc.GRPCInferenceServiceStub(channel)
        response = await getattr(stub, f"RepositoryModel{action}")(request, timeout=TIMEOUT)
    return response.model_name, getattr(response, f"is{action}ed")


def unknown_fields(manifest: Any) -> list[str]:
    """Walks the classes that KServe and Kubernetes generate from their schemas."""
    import kserve.models
    import kubernetes.client

    def walk(value: Any, kind: str, path: str) -> Iterator[str]:
        if isinstance(value, list):
            for item in value:
                yield from walk(item, re.fullmatch(r"(?i)list\[(.*)]", kind)[1], path)
        elif isinstance(value, dict) and not kind.lower().startswith("dict"):
            model = getattr(kserve.models, kind, None) or getattr(kubernetes.client, kind)
            fields = {model.attribute_map[name]: kind for name, kind in model.openapi_types.items()}
            for key, item in value.items():
                yield from walk(item, fields[key], f"{path}.{key}") if key in fields else [f"{path}.{key}"]

    return list(walk(manifest, manifest["apiVersion"].split("/")[1].capitalize() + manifest["kind"], ""))
