"""Starts the peers, which are the engines that vkserve is compared with.

A peer's inputs and outputs are f32 arrays in pageable host memory, as vkserve's are.
"""

import ctypes
import fcntl
from itertools import pairwise
from typing import Any

import numpy as np
from models import build_module
from timing import Arrays, Case, DeviceTimedInfer, Infer, LoadModel

# The time on the device alone is the mean of this many replays, back to back.
DEVICE_REPLAYS = 100


def fold_batch_norms(model: Any) -> Any:
    import torch

    layers = [
        (name, module)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Conv2d) or hasattr(module, "running_var")
    ]
    for (conv_name, conv), (norm_name, norm) in pairwise(layers):
        if isinstance(conv, torch.nn.Conv2d) and hasattr(norm, "running_var"):
            model.set_submodule(conv_name, torch.nn.utils.fuse_conv_bn_eval(conv, norm))
            # Some of timm's norms hold their activation.
            model.set_submodule(norm_name, getattr(norm, "act", torch.nn.Identity()))
    return model


def pytorch(compile_mode: str | None = None, threads: int = 1) -> LoadModel:
    """Runs in f16 and channels-last, with the copies from and to pinned memory inside a CUDA graph.

    `threads` is the number of threads that convert and copy on the host.
    """
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True

    def load(case: Case) -> Infer:
        torch.manual_seed(0)
        model = fold_batch_norms(build_module(case.folder.name).eval())
        model = model.half().cuda().to(memory_format=torch.channels_last)

        def forward(inputs: dict[str, Any]) -> Any:
            if len(inputs) == 1:
                [x] = inputs.values()
                output = model(x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x)
            else:
                # transformers would read a mask of two axes on the host, which a CUDA graph cannot capture.
                output = model(**inputs | {"attention_mask": inputs["attention_mask"][:, None, None, :].bool()})
            return output if isinstance(output, torch.Tensor) else output[0]

        run = torch.compile(forward, mode=compile_mode, dynamic=False) if compile_mode else forward
        example = {name: torch.from_numpy(array) for name, array in case.arrays("inputs").items()}
        pinned = {name: (it.half() if it.is_floating_point() else it).pin_memory() for name, it in example.items()}
        stream = torch.cuda.Stream()
        graph = torch.cuda.CUDAGraph()
        # cuDNN times its algorithms at their first use, and another peer on the card would spoil its choice.
        with (case.folder.parent / "tuning.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            forward({name: it.cuda() for name, it in pinned.items()})
            torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(3):
                pinned_output = run({name: it.cuda() for name, it in pinned.items()}).cpu().pin_memory()
        with torch.cuda.graph(graph, stream=stream):
            on_device = {name: it.cuda(non_blocking=True) for name, it in pinned.items()}
            pinned_output.copy_(run(on_device), non_blocking=True)

        device_graph = torch.cuda.CUDAGraph()
        resident_inputs = {name: it.cuda() for name, it in pinned.items()}
        with torch.cuda.graph(device_graph, stream=stream):
            run(resident_inputs)

        def device_ms(_inputs: Any = resident_inputs) -> float:
            start = torch.cuda.Event(enable_timing=True)
            end = torch.cuda.Event(enable_timing=True)
            start.record()
            for _ in range(DEVICE_REPLAYS):
                device_graph.replay()
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end)) / DEVICE_REPLAYS

        # The graph does not keep the weights alive, so the default argument does.
        def infer(inputs: Arrays, _weights: Any = run) -> Arrays:
            for name, array in inputs.items():
                pinned[name].copy_(torch.from_numpy(array))
            torch.cuda.set_stream(stream)
            graph.replay()
            stream.synchronize()
            return {"y": pinned_output.float().numpy()}

        return DeviceTimedInfer(infer, device_ms)

    return load


def turn_off_tensor_cores(options: Any) -> None:
    """The wheel does not expose `use_cooperative_matrix`, which is the byte before `use_winograd23_convolution`."""
    address = ctypes.c_void_p.from_address(id(options) + object.__basicsize__).value or 0
    flags = (ctypes.c_uint8 * 128).from_address(address)
    before = bytes(flags)
    options.use_winograd23_convolution = False
    [offset] = (at for at in range(len(flags)) if flags[at] != before[at])
    options.use_winograd23_convolution = True
    if flags[offset - 1] != 1:
        raise RuntimeError("ncnn's options are not laid out as expected")
    flags[offset - 1] = 0


def ncnn_vulkan(tensor_cores: bool = True) -> LoadModel:
    """Runs with ncnn's default options, which are f16."""
    import ncnn

    if ncnn.get_gpu_count() == 0:
        raise RuntimeError("ncnn found no GPU, and would quietly use the CPU")
    ncnn.get_gpu_device(ncnn.get_default_gpu_index())

    def load(case: Case) -> Infer:
        net = ncnn.Net()
        net.opt.use_vulkan_compute = True
        if not tensor_cores:
            turn_off_tensor_cores(net.opt)
        if net.load_param(str(case.folder / "model.param")) or net.load_model(str(case.folder / "model.bin")):
            raise RuntimeError(f"ncnn could not load {case.folder.name}")
        outputs = net.output_names()

        def infer(inputs: Arrays) -> Arrays:
            with net.create_extractor() as extractor:
                for name, array in inputs.items():
                    extractor.input(name, ncnn.Mat(array[0]))
                return {name: np.asarray(extractor.extract(name)[1]) for name in outputs}

        return infer

    return load


def onnx_runtime(threads: int | None = None) -> LoadModel:
    """Runs on this many threads of the CPU, or on WebGPU if `threads` is None."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    if threads:
        options.intra_op_num_threads = threads
    else:
        import onnxruntime_ep_webgpu as webgpu

        onnxruntime.register_execution_provider_library("webgpu", webgpu.get_library_path())
        device = next(it for it in onnxruntime.get_ep_devices() if it.ep_name == webgpu.get_ep_name())
        options.add_provider_for_devices([device], {"validationMode": "disabled"})

    def load(case: Case) -> Infer:
        session = onnxruntime.InferenceSession(case.folder / "model.onnx", options)
        if not threads and "webgpu" not in session.get_providers()[0].lower():
            raise RuntimeError(f"ONNX Runtime chose {session.get_providers()}, and not WebGPU")
        return lambda inputs: {"y": session.run(["y"], inputs)[0]}

    return load
