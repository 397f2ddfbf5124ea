# docker compose up cpu    or    docker compose up gpu
# Models in ./repository, or in the folder that FFNSERVE_MODELS names, are served beside the built-in examples.
x-server: &server
  ports: ["${FFNSERVE_PUBLISH:-127.0.0.1:8000}:8000"]
  volumes: ["${FFNSERVE_MODELS:-./repository}:/models:ro"]
  restart: unless-stopped
  stop_grace_period: 60s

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
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
