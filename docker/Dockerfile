# Build from the repository's root: docker build -f docker/Dockerfile -t thinkgate .
FROM python:3.12-slim

# The install builds the CPU kernels, and Triton builds its launchers when the server starts.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# torch's wheels bring the CUDA libraries. They are most of the image, so they get a layer of their own.
ARG TORCH_VERSION=2.13.0
# PyPI's wheel needs a CUDA 13 driver. For CUDA 12, name one of PyTorch's own indexes: see docs/deployment.md.
ARG TORCH_INDEX_URL=
RUN pip install --no-cache-dir ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} "torch==${TORCH_VERSION}"

WORKDIR /opt/thinkgate
COPY pyproject.toml setup.py README.md LICENSE ./
COPY reasoning reasoning
COPY grammar grammar
COPY engine engine
COPY server server
COPY thinkgate thinkgate
COPY docker/constraints.txt ./
RUN pip install --no-cache-dir --constraint constraints.txt .

# A new volume takes its owner from this directory.
RUN useradd --create-home --uid 1000 thinkgate && install -d -o thinkgate -g thinkgate /cache
USER thinkgate
WORKDIR /home/thinkgate
ENV HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/cache/triton \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PYTHONUNBUFFERED=1

EXPOSE 8000
# The first start downloads the model.
HEALTHCHECK --interval=15s --timeout=5s --start-period=30m \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["thinkgate", "serve", "--host", "0.0.0.0"]
