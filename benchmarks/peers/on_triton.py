"""A model for Triton's Python backend, whose process does not read PYTHONPATH."""

import os
import sys

sys.path[:0] = os.environ["IMPORT_FROM"].split(os.pathsep)

import triton_python_backend_utils as triton
from engine import Engine


class TritonPythonModel:
    def initialize(self, _):
        self.engine = Engine()

    def execute(self, requests):
        outputs = self.engine.many([request.inputs()[0].as_numpy() for request in requests])
        return [triton.InferenceResponse([triton.Tensor("y", y)]) for y in outputs]
