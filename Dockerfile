# docker build -t attnd .                      for NVIDIA GPUs
# docker build -t attnd:cpu --target cpu .     for none
#
# The steps are the scripts in deploy/image. docs/deployment.md describes the images.

ARG BASE=debian:12-slim

FROM ${BASE} AS tools
WORKDIR /src
COPY scripts/lib scripts/lib
COPY deploy/image/install-tools deploy/image/
RUN deploy/image/install-tools cpu

FROM tools AS build-cpu
COPY . .
ARG JOBS
RUN --mount=type=cache,target=/root/.cache/ccache deploy/image/build cpu /opt/attnd

FROM tools AS build-cuda
RUN deploy/image/install-tools cuda
COPY . .
ARG JOBS
ARG CUDA_ARCHITECTURES
RUN --mount=type=cache,target=/root/.cache/ccache deploy/image/build cuda /opt/attnd

FROM ${BASE} AS runtime
RUN --mount=type=bind,source=deploy/image,target=/mnt /mnt/add-user
COPY deploy/image/healthcheck /usr/local/bin/attnd-healthcheck
ENV PATH=/opt/attnd/bin:$PATH \
    ATTND_LISTEN=0.0.0.0:8471,unix:/run/attnd/attnd.sock \
    ATTND_METRICS=0.0.0.0:8472 \
    ATTND_STATE_DIR=/var/lib/attnd
USER 10001:10001
EXPOSE 8471 8472
# A start takes as long as loading the saved sessions does.
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m CMD ["attnd-healthcheck"]
ENTRYPOINT ["attnd"]

FROM runtime AS cpu
COPY --from=build-cpu /opt/attnd /opt/attnd
ENV ATTND_DEVICE=cpu

FROM runtime AS cuda
COPY --from=build-cuda /opt/attnd /opt/attnd
# Not `auto`, which would quietly take the CPU. Some clusters mount the driver in /usr/local/nvidia.
ENV ATTND_DEVICE=cuda \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
