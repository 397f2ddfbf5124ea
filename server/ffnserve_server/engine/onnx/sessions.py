"""Opens onnxruntime's sessions."""

import os
from typing import Any

import onnx
import onnxruntime as ort

from .builder import OnnxModel, element_of


def is_quantised(model: onnx.ModelProto) -> bool:
    """onnxruntime would fuse such nodes with the products around them, into integer ones that round differently."""
    return any(node.op_type in ("QuantizeLinear", "DequantizeLinear") for node in model.graph.node)


def session_options(threads: int = 1) -> ort.SessionOptions:
    options = ort.SessionOptions()
    # With more than one, a session starts a pool of its own. onnxruntime's global pool spins when it is idle.
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.log_severity_level = 4  # Failures arrive as exceptions too.
    # A memory pattern is kept for every input shape ever seen, and an arena for each session keeps its own peak.
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.use_env_allocators", "1")
    # Weights that are stored narrower than they are used must be widened once at load, however large they are.
    options.add_session_config_entry("optimization.constant_folding_max_output_size_in_bytes", "0")
    return options


def open_session(model: OnnxModel, options: ort.SessionOptions, provider: Any) -> ort.InferenceSession:
    """The session copies its weights, and is given no folder: onnxruntime would keep the files there mapped."""
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
    if is_quantised(model.proto):
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    values = [
        ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, element_of(array.dtype))
        for array in model.weights.values()
    ]
    if values:
        options.add_external_initializers(list(model.weights), values)
    return ort.InferenceSession(model.proto.SerializeToString(), options, [provider], enable_fallback=0)
