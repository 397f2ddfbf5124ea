"""mosec, with batches of up to $REQUESTS requests."""

import os

import mosec
import numpy as np
import orjson
from engine import Engine

REQUESTS = int(os.environ["REQUESTS"])


class Stage(mosec.Worker):
    def __init__(self):
        super().__init__()
        self.engine = Engine()

    def deserialize(self, body):
        is_json = body.startswith(b'{"embeddings"')
        return is_json, np.array(orjson.loads(body)["embeddings"], np.float32) if is_json else self.engine.rows(body)

    def forward(self, given):
        forms, inputs = zip(*(given if REQUESTS > 1 else [given]), strict=True)
        results = list(zip(forms, self.engine.many(inputs), strict=True))
        return results if REQUESTS > 1 else results[0]

    def serialize(self, result):
        is_json, y = result
        return orjson.dumps({"embeddings": y}, option=orjson.OPT_SERIALIZE_NUMPY) if is_json else y.tobytes()


if __name__ == "__main__":
    server = mosec.Server()
    server.append_worker(Stage, max_batch_size=REQUESTS, max_wait_time=1)
    server.run()
