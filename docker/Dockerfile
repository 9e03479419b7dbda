# From the repository's root: docker build -f docker/Dockerfile --target service .

FROM python:3.11-slim-bookworm AS base
# A new volume takes its owner from the folder that it covers. PyTorch needs its user to have a name.
RUN useradd --uid 10001 --user-group --no-log-init --home-dir /home/hetrl hetrl \
    && install -d -o hetrl -g hetrl /home/hetrl /home/hetrl/.cache /data /runs \
    && python3 -m venv /opt/hetrl
ENV PATH=/opt/hetrl/bin:$PATH HOME=/home/hetrl PYTHONUNBUFFERED=1
WORKDIR /home/hetrl
COPY constraints.txt /src/
# The image has no curl.
HEALTHCHECK --interval=10s --timeout=5s --start-period=2m \
    CMD no_proxy='*' python -c 'import sys, urllib.request as r; r.urlopen(sys.argv[1])' "$HEALTH_URL"


FROM base AS ray-base
# Without this file, Ray asks the clouds' metadata addresses where it is, even with its usage reports off.
RUN echo '{}' > ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled: RAY_AUTH_MODE=token
ENV HEALTH_URL=http://127.0.0.1:52365/api/local_raylet_healthz
ENTRYPOINT ["ray", "start", "--block"]


FROM ray-base AS ray
# Where PyTorch comes from. Empty means PyPI, whose build is for CUDA and takes several GB.
ARG TORCH_INDEX=
# Before the source, so that a change there does not fetch it again. Its dependencies come from PyPI,
# since PyTorch's indexes need not have the pinned versions.
RUN pip install --no-cache-dir -c /src/constraints.txt --no-deps ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch \
    && pip install --no-cache-dir -c /src/constraints.txt torch
COPY pyproject.toml README.md /src/
COPY hetrl /src/hetrl
RUN pip install --no-cache-dir -c /src/constraints.txt '/src[run]' && rm -r /src
USER 10001:10001


FROM ray-base AS ray-gpu
# Triton compiles its launchers as vLLM starts.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -r /var/lib/apt/lists
COPY pyproject.toml README.md /src/
COPY hetrl /src/hetrl
# vLLM pins its own PyTorch and FastAPI, which are not those of constraints.txt.
RUN pip install --no-cache-dir '/src[run,vllm]' && rm -r /src
USER 10001:10001


FROM base AS service
COPY pyproject.toml README.md /src/
COPY hetrl /src/hetrl
RUN pip install --no-cache-dir -c /src/constraints.txt /src && rm -r /src
ENV HEALTH_URL=http://127.0.0.1:8000/healthz
USER 10001:10001
EXPOSE 8000
ENTRYPOINT ["hetrl", "serve", "--host=0.0.0.0", "--data-dir=/data"]
