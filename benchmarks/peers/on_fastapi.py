"""Plain FastAPI, as its tutorial would have it: a pydantic model for JSON, and no batching."""

import numpy as np
from engine import Engine
from fastapi import FastAPI, Request, Response
from pydantic import BaseModel

engine, app = Engine(), FastAPI()


class Embeddings(BaseModel):
    embeddings: list[list[float]]


@app.post("/bytes")
async def from_bytes(request: Request):
    return Response(engine.one(engine.rows(await request.body())).tobytes())


@app.post("/json")
async def from_json(given: Embeddings) -> Embeddings:
    return Embeddings(embeddings=engine.one(np.array(given.embeddings, np.float32)).tolist())
