# For `serve deploy`, or as the serveConfigV2 of a KubeRay RayService. Every node needs ffnserve[cuda,ray] and /models.
proxy_location: EveryNode
http_options: {host: 0.0.0.0, port: 8000}
applications:
  - name: ffnserve
    route_prefix: /
    import_path: ffnserve.cluster:build
    args:
      source: /models
      device: cuda
      shards: 2
      replicas: 1
      max_replicas: 4
