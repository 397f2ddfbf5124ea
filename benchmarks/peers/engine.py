"""The block that every peer serves: the file in $BLOCK, on one onnxruntime thread."""

import os

import numpy as np
import onnxruntime


class Engine:
    def __init__(self):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(os.environ["BLOCK"], options)
        self.width = self._session.get_inputs()[0].shape[1]

    def rows(self, body):
        return np.frombuffer(body, np.float32).reshape(-1, self.width)

    def one(self, x):
        return self._session.run(["y"], {"x": x})[0]

    def many(self, inputs):
        y, stop = self.one(inputs[0] if len(inputs) == 1 else np.concatenate(inputs)), 0
        return [y[stop : (stop := stop + len(x))] for x in inputs]
