"""What every peer serves: the files in the folder $BLOCKS, on one onnxruntime thread.

If there are several, a row's last number says which is wanted. That spares the peers any routing.
"""

import os
from pathlib import Path

import numpy as np
import onnxruntime


class Engine:
    def __init__(self):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        files = sorted(Path(os.environ["BLOCKS"]).glob("*.onnx"), key=lambda file: int(file.stem))
        self._sessions = [onnxruntime.InferenceSession(file, options) for file in files]
        self.width = self._sessions[0].get_inputs()[0].shape[1] + (len(files) > 1)

    def rows(self, body):
        return np.frombuffer(body, np.float32).reshape(-1, self.width)

    def one(self, x):
        if len(self._sessions) > 1:
            return self._sessions[int(x[0, -1])].run(["y"], {"x": x[:, :-1]})[0]
        return self._sessions[0].run(["y"], {"x": x})[0]

    def many(self, inputs):
        y, stop = self.one(inputs[0] if len(inputs) == 1 else np.concatenate(inputs)), 0
        return [y[stop : (stop := stop + len(x))] for x in inputs]
