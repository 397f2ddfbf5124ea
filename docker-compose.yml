# docker compose up cpu    or    docker compose up gpu    or, for two shards, docker compose up proxy
# Models in ./repository, or in the folder that FFNSERVE_MODELS names, are served beside the built-in examples.
x-server: &server
  ports: &published ["${FFNSERVE_PUBLISH:-127.0.0.1:8000}:8000"]
  volumes: ["${FFNSERVE_MODELS:-./repository}:/models:ro"]
  environment:
    # Only localhost, IP addresses and these names are answered, so that no web page can reach the port by DNS rebinding.
    FFNSERVE_ALLOWED_HOSTS: cpu,gpu,proxy,shard-0,shard-1,${FFNSERVE_ALLOWED_HOSTS:-}
    FFNSERVE_API_KEY:  # yours, if it is set
  restart: unless-stopped
  stop_grace_period: &drain 335s  # --timeout, 30 s more for slow readers, and time to exit

x-shard: &shard
  <<: *server
  profiles: [shards]
  ports: []
  build: {context: ., target: cpu}

services:
  cpu:
    <<: *server
    build: {context: ., target: cpu}
    command: [--device, cpu]

  gpu:
    <<: *server
    profiles: [gpu]
    build: {context: ., target: cuda}
    command: [--device, cuda]
    deploy:
      resources:
        reservations:
          # The server uses one card. For more, list them here, and give --device cuda:0,1 above.
          devices: [{driver: nvidia, device_ids: ["${FFNSERVE_CARD:-0}"], capabilities: [gpu]}]

  # These serve only the repository. Their layers must agree with the map in deploy/nginx.conf.
  shard-0:
    <<: *shard
    command: [/models, --layers, 0-14]

  shard-1:
    <<: *shard
    command: [/models, --layers, 15-29]

  proxy:
    image: nginx:stable
    profiles: [shards]
    ports: *published
    volumes: ["./deploy/nginx.conf:/etc/nginx/conf.d/default.conf:ro"]
    restart: unless-stopped
    stop_grace_period: *drain
    depends_on:
      shard-0: {condition: service_healthy, restart: true}
      shard-1: {condition: service_healthy, restart: true}
