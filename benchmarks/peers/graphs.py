"""ONNX graphs, and the two engines that run them."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np

from benchmarks.case import installed

Step = Callable[[np.ndarray], np.ndarray]
Engine = Callable[[bytes, int, bool], Step]


class Graph:
    """Nodes from the input "x" to the last one added."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Append a node whose inputs are earlier outputs or constants, and return its output."""
        from onnx import helper

        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        self.nodes.append(helper.make_node(operator, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def _constant(self, value: Any) -> str:
        from onnx import numpy_helper

        self.constants.append(
            numpy_helper.from_array(np.asarray(value, np.float32), f"c{len(self.constants)}")
        )
        return self.constants[-1].name

    def model(self, shape: tuple[int, ...]) -> bytes:
        from onnx import TensorProto, helper

        source = helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)
        result = helper.make_tensor_value_info(self.nodes[-1].output[0], TensorProto.FLOAT, None)
        graph = helper.make_graph(self.nodes, "case", [source], [result], self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
        return model.SerializeToString()


def onnx_runtime(model: bytes, threads: int, whole: bool) -> Step:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda x: session.run(None, {"x": x})[0]


@cache
def _openvino_core() -> Any:
    import openvino

    core = openvino.Core()
    # Left alone, it would compute in bfloat16 where the processor has it.
    core.set_property("CPU", {"INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False})
    return core


def open_vino(model: bytes, threads: int, whole: bool) -> Step:
    core, settings = _openvino_core(), {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    # Its output buffer is reused, so it can be shared only when one step does the whole batch.
    return lambda x: request.infer([x], share_inputs=True, share_outputs=whole)[0]


def engines(dtype: np.dtype, held_to_avx2: bool = False) -> Iterator[tuple[str, Engine]]:
    """The installed engines that can do the job. Both are imported here, before memory is watched."""
    if dtype != np.float32 or not installed("onnx"):
        return
    if installed("onnxruntime") and not held_to_avx2:  # it has no setting that caps its instruction set
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        yield "ONNX Runtime", onnx_runtime
    if installed("openvino"):
        _openvino_core()
        yield "OpenVINO", open_vino
