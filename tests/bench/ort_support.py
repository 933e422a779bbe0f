"""Run and time one ONNX operator in ONNX Runtime, on its CPU or its WebGPU provider.

The WebGPU provider is the wheel `onnxruntime-ep-webgpu`. It needs a real GPU: see `has_webgpu`.
"""

import importlib.util
import time
from functools import cache

import numpy as np
import onnxruntime as ort
from onnx import helper, numpy_helper

ort.set_default_logger_severity(3)


@cache
def _webgpu_device():
    if not importlib.util.find_spec("onnxruntime_ep_webgpu"):
        return None
    import onnxruntime_ep_webgpu as plugin

    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    return next((device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name()), None)


def has_webgpu():
    return _webgpu_device() is not None


def _session(op, inputs, attributes, webgpu, repeats=1, whole_output=True, consumed=False, captured=False):
    """`repeats` nodes of `op`, of which the last gives the output. Inputs are constants, so they are uploaded once."""
    choices = [item if isinstance(item, list) else [item] for item in inputs]
    names = [[f"in{i}_{repeat % len(arrays)}" * (arrays[0] is not None) for i, arrays in enumerate(choices)]
             for repeat in range(repeats)]  # fmt: skip
    constants = {f"in{i}_{j}": a for i, arrays in enumerate(choices) for j, a in enumerate(arrays[:repeats])}
    domain = "com.microsoft" if op == "MatMulNBits" else ""
    nodes = [helper.make_node(op, used, [f"y{i}"], domain=domain, **attributes) for i, used in enumerate(names)]
    if consumed:  # Shape runs no kernel
        shapes = [helper.make_node("Shape", [f"y{i}"], [f"shape{i}"]) for i in range(repeats - 1)]
        nodes = [node for pair in zip(nodes, shapes, strict=False) for node in pair] + nodes[-1:]
    first = choices[0][0]
    if not whole_output:
        constants |= {"zeros": np.zeros(first.ndim, np.int64), "ones": np.ones(first.ndim, np.int64)}
        nodes.append(helper.make_node("Slice", [nodes[-1].output[0], "zeros", "ones"], ["corner"]))
    output = helper.make_tensor_value_info(nodes[-1].output[0], helper.np_dtype_to_tensor_dtype(first.dtype), None)
    tensors = [numpy_helper.from_array(a, name) for name, a in constants.items() if a is not None]
    opsets = [helper.make_opsetid("", 19), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(helper.make_graph(nodes, op, [], [output], tensors), opset_imports=opsets, ir_version=9)

    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    # The optimiser would fold the constants and merge the repeats.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_pattern = not captured
    if webgpu:
        options.add_provider_for_devices([_webgpu_device()], {"enableGraphCapture": "1"} if captured else {})
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return ort.InferenceSession(model.SerializeToString(), options, None if webgpu else ["CPUExecutionProvider"])


@cache
def _idle_session():
    """The provider drops its device and its compiled shaders with its last session, so one stays open."""
    return _session("Relu", [np.ones(4, np.float32)], {}, webgpu=True)


def run_op(op, inputs, webgpu=False, **attributes):
    """The output of `op` for `inputs`: arrays, with None for one that is left out."""
    return _session(op, inputs, attributes, webgpu).run(None, {})[0]


def _replay(session, like):
    """A function that runs a session's captured graph, and waits for its output."""
    binding = session.io_binding()
    corner = session.create_ortvalue_from_shape_and_type([1] * like.ndim, like.dtype.type, "webgpu")
    binding.bind_ortvalue_output("corner", corner)
    return lambda: (session.run_with_iobinding(binding), binding.copy_outputs_to_cpu(), corner)


def op_seconds(op, inputs, chains=(8, 72), runs=7, warm=0.0, captured=False, **attributes):
    """The time of one `op` on WebGPU: the difference between two chains of it, in which start and download cancel.

    An input that is a list of arrays is rotated along the chain, which keeps weights out of the cache.
    Each chain first runs for `warm` seconds, to raise an idle GPU's clocks.
    `captured` turns on the provider's graph capture, which replays the commands of an earlier run.
    """
    _idle_session()

    def chain_seconds(length, consumed):
        session = _session(op, inputs, attributes, True, length, False, consumed, captured)
        run = _replay(session, inputs[0]) if captured else lambda: session.run(None, {})
        run()
        times, warmed = [], time.perf_counter() + warm
        while time.perf_counter() < warmed:
            run()
        for _ in range(runs + 1):
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        return np.median(times[1:])

    def per_op(consumed):
        short, long = chains
        return float(chain_seconds(long, consumed) - chain_seconds(short, consumed)) / (long - short)

    # An output that nothing consumes is never released, so each op would pay for a new buffer. For a short op the
    # consumer itself can cost more than that, and the peer gets the better of the two ways.
    seconds = per_op(consumed=True)
    return seconds if captured or seconds > 100e-6 else min(seconds, per_op(consumed=False))
