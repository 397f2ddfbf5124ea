# Targets: cuda (the default) and cpu serve, without torch; export runs `ffnserve export`.
# The NVIDIA libraries come as Python packages, so any base with Python 3.11 or later and venv will do.
ARG BASE=python:3.12-slim

FROM ${BASE} AS base
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
RUN useradd --uid 10001 --create-home ffnserve && install -d -o ffnserve /models

FROM base AS source
RUN python3 -m venv /opt/venv
COPY . /source
WORKDIR /source

FROM source AS cpu-packages
RUN pip install --constraint requirements/pins.txt ".[cpu,grpc,otlp]"

FROM source AS cuda-packages
RUN pip install --constraint requirements/pins.txt --constraint requirements/nvidia.txt ".[cuda,grpc,otlp]"

FROM cpu-packages AS export-packages
RUN pip install --constraint requirements/pins.txt ".[cpu,export]" \
  && python -P -m ffnserve_export.examples /examples

FROM base AS export
COPY --from=export-packages /opt/venv /opt/venv
# Run with --user, the process has no home, and torch cannot look its name up.
ENV HF_HOME=/tmp/huggingface USER=ffnserve
USER 10001
ENTRYPOINT ["ffnserve", "export"]

FROM base AS serving
COPY --from=export-packages /examples /opt/examples
ENV FFNSERVE_HOST=0.0.0.0 FFNSERVE_SOURCES=/opt/examples,/models
USER 10001
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=120s CMD ["python", "-m", "ffnserve.probe"]
ENTRYPOINT ["ffnserve", "serve"]

FROM serving AS cpu
COPY --from=cpu-packages /opt/venv /opt/venv

FROM serving AS cuda
COPY --from=cuda-packages /opt/venv /opt/venv
# GKE mounts the driver's libraries here, and leaves it to the image to find them.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility
