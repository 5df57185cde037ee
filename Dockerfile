#   docker build -t kernelwire:cuda .
#   docker build -t kernelwire:cpu --build-arg DEVICE=cpu .
# See docs/deploying.md.
ARG DEVICE=cuda
# The bases of the CPU image, and of the CUDA image. Each is Debian 12, Ubuntu 24.04 or later.
ARG CPU_IMAGE=docker.io/library/debian:12-slim
ARG CUDA_BUILD_IMAGE=docker.io/nvidia/cuda:13.0.1-devel-ubuntu24.04
ARG CUDA_IMAGE=docker.io/nvidia/cuda:13.0.1-runtime-ubuntu24.04

FROM ${CPU_IMAGE} AS cpu-tools
ENV WITH_CUDA=OFF
FROM ${CUDA_BUILD_IMAGE} AS cuda-tools
ENV WITH_CUDA=ON
FROM ${CPU_IMAGE} AS cpu-base
FROM ${CUDA_IMAGE} AS cuda-base

# buildah 1.28 chooses the stages that it needs without the defaults of ARG.
FROM ${DEVICE:-cuda}-tools AS build
WORKDIR /source
COPY tools/build-packages.txt tools/
RUN apt-get update && DEBIAN_FRONTEND=noninteractive xargs -a tools/build-packages.txt \
      apt-get install --yes --no-install-recommends
COPY . .
RUN cmake --preset release -DKERNELWIRE_CUDA=$WITH_CUDA -DKERNELWIRE_TESTS=OFF \
    && cmake --build --preset release --target server \
    && cmake --install build/release --strip --component server --prefix /opt/kernelwire

FROM ${DEVICE:-cuda}-base
ARG DEVICE
COPY --from=build /opt/kernelwire /opt/kernelwire
RUN useradd --uid 10001 kernelwire && install -d -o kernelwire /var/cache/kernelwire
USER 10001
# These listen beyond loopback, so the server starts only with TLS and tokens, or with --insecure.
ENV KERNELWIRE_DEVICE=${DEVICE} \
    KERNELWIRE_LISTEN=0.0.0.0:50051 \
    KERNELWIRE_METRICS_LISTEN=0.0.0.0:9464 \
    KERNELWIRE_CACHE_DIR=/var/cache/kernelwire \
    KERNELWIRE_LOG_FORMAT=json
EXPOSE 50051 9464
# Neither base has an HTTP client.
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD ["bash", "-c", \
  "exec 3<>/dev/tcp/127.0.0.1/${KERNELWIRE_METRICS_LISTEN##*:} && printf 'GET /readyz HTTP/1.0\\r\\n\\r\\n' >&3 && read -r _ status _ <&3 && [ $status = 200 ] || exit 1"]
ENTRYPOINT ["/opt/kernelwire/bin/kernelwire-server"]
