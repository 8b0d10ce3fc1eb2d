# docker build -t kvkeep .
# docker run --gpus all --user "$(id -u)" -v "$KVKEEP_RUNTIME_DIR:/run/kvkeep" kvkeep
ARG CUDA=13.0.2

FROM nvidia/cuda:${CUDA}-devel-ubuntu24.04 AS toolkit

FROM mambaorg/micromamba:2-debian12-slim AS build
USER root
COPY --from=toolkit /usr/local/cuda/ /usr/local/cuda/
# Debian's GCC and CMake are too old. With / as its sysroot, this GCC uses Debian's libraries.
RUN micromamba create -y -p /opt/gcc -c conda-forge gxx_impl_linux-64=16 \
    && micromamba create -y -p /opt/cmake -c conda-forge cmake=4.4
ENV PATH=/opt/cmake/bin:/usr/local/cuda/bin:$PATH LD_LIBRARY_PATH=/opt/gcc/lib \
    CC="/opt/gcc/bin/x86_64-conda-linux-gnu-gcc --sysroot=/" \
    CXX="/opt/gcc/bin/x86_64-conda-linux-gnu-g++ --sysroot=/"
COPY deploy/packages.txt /tmp/
RUN apt-get update && DEBIAN_FRONTEND=noninteractive \
    xargs apt-get install -y --no-install-recommends </tmp/packages.txt
COPY . /src
# Set to one architecture, such as 90, for a faster build.
ARG CUDAARCHS
RUN --mount=type=cache,target=/ccache export CCACHE_DIR=/ccache \
    && cmake -S /src -B /build -G Ninja -DKVKEEP_PACKAGE=ON -DKVKEEP_PYTHON=OFF -DKVKEEP_TESTS=OFF \
    && cmake --build /build \
    && cmake --install /build --prefix /opt/kvkeep --component programs libraries --strip

FROM nvidia/cuda:${CUDA}-base-ubuntu24.04
# The daemon loads UCX at run time for --peer-transport ucx, so it is not a bundled library.
RUN apt-get update && DEBIAN_FRONTEND=noninteractive \
    apt-get install -y --no-install-recommends libucx0 && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/kvkeep /opt/kvkeep
ENV PATH=/opt/kvkeep/bin:$PATH KVKEEP_RUNTIME_DIR=/run/kvkeep STATE_DIRECTORY=/var/cache/kvkeep
# A new volume inherits the owner of its mount point.
RUN install -d -o 1000 -g 1000 -m 700 /run/kvkeep /var/cache/kvkeep && kvkeepd --version
# A numeric id lets Kubernetes verify runAsNonRoot.
USER 1000:1000
HEALTHCHECK --interval=30s --timeout=10s --start-period=2m CMD ["kvkeep", "status"]
ENTRYPOINT ["kvkeepd"]
