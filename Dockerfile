# A plain Python base with pip's CUDA libraries: NVIDIA's own images refuse to start on an older driver.
#   docker build -t jaxserve .                               drivers from 525
#   docker build -t jaxserve --target forward-compatible .   also driver 470, on data-centre GPUs
#   --build-arg EXTRA=cuda13, v100 or cpu                    in place of cuda12
FROM python:3.12-slim-bookworm AS plain

# NCCL loads rdma-core's libraries to reach InfiniBand and RoCE, and without them takes TCP.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends rdma-core ibverbs-providers ibverbs-utils libcap2-bin \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /tmp jaxserve \
    && install -D /usr/bin/setpriv /usr/local/libexec/setpriv-ipc-lock \
    && setcap cap_ipc_lock=p /usr/local/libexec/setpriv-ipc-lock
COPY configs/docker/with-ipc-lock configs/docker/vllm /usr/local/bin/
COPY configs/docker/api_server.py /usr/local/lib/python3.12/site-packages/vllm/entrypoints/openai/

ARG EXTRA=cuda12
# The kernels for a CPU are built at the first start, for the machine that it is on.
RUN if [ "$EXTRA" = cpu ]; then \
        apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*; \
    fi
RUN --mount=type=bind,target=/source \
    pip install --no-cache-dir --constraint /source/constraints.txt "/source[otel$([ "$EXTRA" = cpu ] || echo ",$EXTRA")]"

# The two folders are where Google's and older device plugins put the driver.
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib
EXPOSE 8000 50051
# It runs as root unless told otherwise, as vLLM's image does, so that a mount at /root/.cache/huggingface is found.
ENTRYPOINT ["jaxserve", "serve", "--host", "0.0.0.0"]

# Not the default, because these libraries fail on a driver newer than 570, and on consumer GPUs.
FROM plain AS forward-compatible
COPY --from=nvidia/cuda:12.8.1-base-ubuntu22.04 /usr/local/cuda-12.8/compat /usr/local/cuda/compat
ENV LD_LIBRARY_PATH=/usr/local/cuda/compat:$LD_LIBRARY_PATH

FROM plain
