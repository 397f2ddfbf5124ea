"""Opens sessions on the CUDA provider, with every silent road back to the CPU closed."""

import onnxruntime as ort

from ffnserve_ir.errors import LoadError

from ..onnx.builder import SHAPE_NODE, OnnxModel
from ..onnx.sessions import open_session, session_options

PROVIDER = "CUDAExecutionProvider"


def open_on_stream(model: OnnxModel, index: int, stream: int, tf32: bool) -> ort.InferenceSession:
    options = session_options()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    # The arena would round an opaque model's weights up to its own sizes.
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    settings = {"device_id": index, "use_tf32": int(tf32), "user_compute_stream": str(stream)}
    session = open_session(model, options, (PROVIDER, settings))
    if session.get_providers()[0] != PROVIDER:
        raise LoadError("the CUDA provider did not load; an NVIDIA library or the driver is missing")
    strays = {
        node.op_type
        for subgraph in session.get_provider_graph_assignment_info()
        if subgraph.ep_name != PROVIDER
        for node in subgraph.get_nodes()
        if not node.name.startswith(SHAPE_NODE)
    }
    if strays:
        raise LoadError(f"CUDA has no kernel for its {', '.join(sorted(strays))} nodes; serve it with --device cpu")
    return session
