# From the repository's root: docker build -f k8s/Dockerfile --build-arg DEVICE=gpu -t silent-exit:0.5.0-gpu .
ARG DEVICE=cpu

FROM ubuntu:24.04 AS cpu
ENV INSTALL_OPTIONS="--torch-backend cpu"

# vLLM compiles some of its kernels as it starts, so it needs the CUDA toolkit and a compiler.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04 AS gpu
ENV INSTALL_OPTIONS="--extra vllm vllm==0.36.0"

FROM ${DEVICE}
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates g++ python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/uv \
    && /opt/uv/bin/pip install --no-cache-dir uv
# Ubuntu's own Python is too old. uv installs 3.14 in a directory that every user can read.
RUN UV_PYTHON_INSTALL_DIR=/opt/python /opt/uv/bin/uv venv --no-cache --seed --python 3.14 /opt/venv
ENV VIRTUAL_ENV=/opt/venv PATH=/opt/venv/bin:$PATH:/opt/uv/bin

# The dependencies come first, so that a change to the code does not reinstall them.
COPY pyproject.toml /src/
RUN uv pip install --no-cache --compile-bytecode -r /src/pyproject.toml $INSTALL_OPTIONS ray==2.61.0
COPY . /src
RUN uv pip install --no-cache --compile-bytecode --no-deps /src \
    && useradd --create-home --uid 10001 ray

USER 10001
WORKDIR /home/ray
# A Ray head queries three cloud metadata addresses unless this file exists.
RUN echo '{}' > /home/ray/ray_bootstrap_config.yaml
# Without RAY_USAGE_STATS_REPORT_URL, Ray would still send a report that usage stats are disabled.
ENV HOME=/home/ray RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
