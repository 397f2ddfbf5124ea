"""The help of `serve` and `cluster`, with a row for each setting. It needs no extra, as the settings' classes do."""

from ffnserve_ir.weight_formats import FORMATS

from .parser import Flag

SERVE = {
    "sources": Flag(
        "SOURCE",
        "repositories, models, checkpoints or adapters (folders or Hub ids), .gguf files or ID:VARIANT, "
        "and .onnx or .pt2 files (default: the built-in examples)",
    ),
    "host": Flag("HOST", "address to listen on (default: 127.0.0.1)"),
    "allowed_hosts": Flag("NAME,...", "names by which callers reach us, such as a proxy's"),
    "port": Flag("PORT", "port to listen on; 0 takes a free one (default: 8000)"),
    "grpc_port": Flag("PORT", "also serve the Open Inference Protocol by gRPC"),
    "metrics_port": Flag("PORT", "also serve /metrics and the probes, with no key"),
    "uds": Flag("PATH", "also listen on this Unix socket, whose clients share memory with us"),
    "device": Flag("DEVICE", "auto, cpu, cuda, or cuda:N[,N...] (default: auto)"),
    "layers": Flag("LAYERS", "of each model, serve only these layers, such as 0,3-5"),
    "precision": Flag("PRECISION", f"for sources that need exporting: {', '.join(FORMATS)} (default: fp32)"),
    "engine": Flag("ENGINE", "auto runs FFNs on our own CPU kernels; onnxruntime runs their graphs (default: auto)"),
    "tf32": Flag(None, "let CUDA multiply fp32 in TF32, which is faster and keeps three digits"),
    "threads": Flag("THREADS", "compute threads in all (default: the cores available)"),
    "workers": Flag("WORKERS", "processes, each with all the weights (default: one a device)"),
    "watch": Flag(None, "load, replace and drop models as their folders change"),
    "api_key": Flag("KEY", "a bearer token that requests must carry"),
    "ssl_certfile": Flag("CERTFILE", "serve HTTPS with this certificate"),
    "ssl_keyfile": Flag("KEYFILE", "its private key, if that is in a file of its own"),
    "root_path": Flag("PATH", "the prefix that a proxy strips, such as /ffn"),
    "log_format": Flag("FORMAT", "text or json (default: text)"),
    "access_log": Flag(None, "log a line for each request"),
    "otlp_endpoint": Flag("URL", "send traces to this collector, by OTLP over HTTP"),
    "embeddings_url": Flag("URL", "serve POST /v1/embeddings, with this service's vectors of the texts"),
    "embeddings_model": Flag("NAME", "the model to ask that service for"),
    "embeddings_api_key": Flag("KEY", "that service's key; prefer the variable, since flags show in ps"),
    "expert_metrics": Flag(None, "count the tokens of each expert of each mixture in /metrics"),
    "timeout": Flag("TIMEOUT", "seconds that a request may take (default: 300)"),
    "max_batch_tokens": Flag("TOKENS", "tokens in a batch (default: chosen by device)"),
    "max_body_bytes": Flag("BYTES", "size of a request's body (default: 536870912)"),
    "max_json_bytes": Flag("BYTES", "size of the JSON in a body (default: 536870912)"),
    "max_inflated_bytes": Flag("BYTES", "size of a compressed body once inflated (default: as a body)"),
    "max_reply_bytes": Flag("BYTES", "size of a reply (default: 536870912)"),
    "max_pending_bytes": Flag("BYTES", "all bytes being received, queued or sent (default: 4294967296)"),
    "max_device_bytes": Flag("BYTES", "each worker's CUDA arena (default: no limit)"),
}
CLUSTER = {
    "source": Flag("SOURCE", "an exported model or a repository, at the same path on every node"),
    "address": Flag("ADDRESS", "a Ray cluster's, or auto (default: start a local one)"),
    "shards": Flag("SHARDS", "parts to divide the layers into (default: 1)"),
    "replicas": Flag("REPLICAS", "copies of each shard (default: 1)"),
    "max_replicas": Flag("REPLICAS", "let Ray add copies under load, up to this many"),
    "port": Flag("PORT", "port to listen on, on the head node (default: 8000)"),
    "device": Flag("DEVICE", "cpu, cuda, or auto: cuda if Ray has a GPU (default: auto)"),
    "threads": Flag("THREADS", "CPUs a replica (default: 1, or its share if local)"),
    "gpus": Flag("GPUS", "GPUs a replica (default: 1, or its share if local)"),
    **{
        name: SERVE[name]
        for name in (
            *("host", "allowed_hosts", "layers", "engine", "tf32", "api_key", "expert_metrics", "timeout"),
            *(name for name in SERVE if name.startswith("max_")),
        )
    },
}
