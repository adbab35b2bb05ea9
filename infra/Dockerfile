# From the repository's root:
#   docker build -f infra/Dockerfile --build-arg FLAVOUR=gpu -t REGISTRY/gigamil:0.1.0-gpu .
# torch and cuCIM bring their CUDA libraries as wheels, so both flavours have the same base.
ARG BASE=python:3.11.14-slim-bookworm

FROM ${BASE} AS build
ARG FLAVOUR=cpu
WORKDIR /src
COPY . .
RUN sh infra/install.sh "${FLAVOUR}" /opt/gigamil

FROM ${BASE}
# On a GPU, Triton compiles a small C launcher when it is first used.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
# Any user may write to this home, since cluster.user can choose another.
# Without the file in it, Ray's head asks cloud metadata addresses who hosts it.
RUN useradd --uid 1000 --user-group --create-home gigamil \
    && chmod 1777 /home/gigamil \
    && echo '{}' > /home/gigamil/ray_bootstrap_config.yaml
COPY --from=build /opt/gigamil /opt/gigamil
ENV PATH=/opt/gigamil/bin:${PATH} \
    HOME=/home/gigamil \
    USER=gigamil \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI="" \
    HF_HUB_DISABLE_TELEMETRY=1
USER 1000:1000
WORKDIR /home/gigamil
CMD ["gigamil", "--help"]
