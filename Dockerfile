#   docker build -t glm-offload:0.2.0 .                      for an NVIDIA GPU
#   docker build -t glm-offload:0.2.0-cpu --target cpu .
#   docker build --target test .                             the C++ tests, on the image's libraries

# Replace these with any Debian 13, and any image that has /bin/micromamba.
ARG BASE_IMAGE=docker.io/library/debian:trixie-20261123-slim
ARG MICROMAMBA_IMAGE=docker.io/mambaorg/micromamba:2.9.0

FROM ${MICROMAMBA_IMAGE} AS micromamba

# The libraries come from conda-forge, since the distribution's gRPC is no longer maintained.
# They are installed where they will run, because OpenSSL and curl have that path built in.
FROM ${BASE_IMAGE} AS tools-cpu
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ca-certificates
COPY --from=micromamba /bin/micromamba /usr/local/bin/
ENV PREFIX=/opt/glm-offload MAMBA_ROOT_PREFIX=/opt/mamba CCACHE_DIR=/ccache
ENV PATH=${PREFIX}/bin:${PATH}
WORKDIR /src
COPY deploy/image/packages.txt deploy/image/
RUN micromamba create -y -q -p "$PREFIX" --override-channels -c conda-forge -f deploy/image/packages.txt

FROM tools-cpu AS tools-gpu
COPY deploy/image/packages-cuda.txt deploy/image/
RUN micromamba install -y -q -p "$PREFIX" --override-channels -c conda-forge -f deploy/image/packages-cuda.txt

FROM tools-cpu AS build-cpu
ARG CMAKE_BUILD_PARALLEL_LEVEL
COPY . .
RUN --mount=type=cache,target=/ccache deploy/image/build /out -DGLM_OFFLOAD_CUDA=OFF

FROM tools-gpu AS build-gpu
ARG CMAKE_BUILD_PARALLEL_LEVEL
COPY . .
RUN --mount=type=cache,target=/ccache deploy/image/build /out -DGLM_OFFLOAD_CUDA=ON

FROM build-cpu AS test
ARG CMAKE_BUILD_PARALLEL_LEVEL
RUN --mount=type=cache,target=/ccache cmake --preset default -DBUILD_TESTING=ON \
    && cmake --build --preset default && ctest --preset default

FROM ${BASE_IMAGE} AS runtime
# Group 0 may write to the cache, for clusters that pick a user themselves.
RUN echo 'glm-offload:x:65532:65532::/cache:/usr/sbin/nologin' >>/etc/passwd \
    && echo 'glm-offload:x:65532:' >>/etc/group \
    && install -d -o 65532 -g 0 -m 775 /cache
LABEL org.opencontainers.image.title=glm-offload \
      org.opencontainers.image.description="Serves the dense and expert MLP layers of GLM checkpoints over gRPC"
ENV PATH=/opt/glm-offload/bin:${PATH} HF_HOME=/cache
USER 65532:65532
EXPOSE 50051 9464
# Not ready is not unhealthy until a download has had an hour.
HEALTHCHECK --interval=10s --timeout=5s --start-period=1h CMD ["glm-offload", "health"]

# [::] serves IPv4 too, also on a host without IPv6.
FROM runtime AS cpu
COPY --from=build-cpu /out /
ENTRYPOINT ["glm-offload-server", "--listen=[::]:50051", "--http_listen=[::]:9464", "--device=cpu"]

FROM runtime AS gpu
COPY --from=build-gpu /out /
# The container runtime brings the driver; GKE puts it in /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility NVIDIA_REQUIRE_CUDA="cuda>=13.0" \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# Not "auto": a forgotten --gpus should be an error, not a slow server.
ENTRYPOINT ["glm-offload-server", "--listen=[::]:50051", "--http_listen=[::]:9464", "--device=cuda"]
