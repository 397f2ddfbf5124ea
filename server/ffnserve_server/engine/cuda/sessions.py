"""Opens sessions on the CUDA provider, with every silent road back to the CPU closed."""

from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

from ffnserve_ir.errors import LoadError
from ffnserve_ir.folder.manifest import SHAPE_NODE
from ffnserve_ir.weight_formats import FORMATS

from ..device import Weights, open_session, session_options

PROVIDER = "CUDAExecutionProvider"


def open_on_stream(graph: bytes, weights: Weights, index: int, stream: int, tf32: bool) -> ort.InferenceSession:
    options = session_options()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    # The arena would round the weights up to its own sizes.
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    settings = {"device_id": index, "use_tf32": int(tf32), "user_compute_stream": str(stream)}
    session = open_session(graph, weights, options, (PROVIDER, settings))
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


class EdgeSessions(NamedTuple):
    """The graphs that go around any layer's own. Their sources are beside them, in graphs/."""

    squares: ort.InferenceSession
    copy: ort.InferenceSession
    widen: dict[np.dtype[Any], ort.InferenceSession]
    narrow: dict[np.dtype[Any], ort.InferenceSession]

    @classmethod
    def open(cls, index: int, stream: int) -> "EdgeSessions":
        def session(name: str) -> ort.InferenceSession:
            graph = files(__package__).joinpath(f"graphs/{name}.onnx").read_bytes()
            return open_on_stream(graph, {}, index, stream, tf32=False)

        halves = [row for row in FORMATS.values() if row.is_half]
        return cls(
            session("squares"),
            session("copy"),
            widen={row.dtype: session(f"widen_{row.name}") for row in halves},
            narrow={row.dtype: session(f"narrow_{row.name}") for row in halves},
        )
