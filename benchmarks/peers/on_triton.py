"""A model for Triton's Python backend, whose process does not read PYTHONPATH."""

import os
import sys

import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, _):
        sys.path += os.environ["IMPORT_FROM"].split(os.pathsep)
        from engine import Engine

        self.engine = Engine()

    def execute(self, requests):
        outputs = self.engine.many([request.inputs()[0].as_numpy() for request in requests])
        return [triton.InferenceResponse([triton.Tensor("y", y)]) for y in outputs]
