# From the repository's root: docker build -f deploy/Dockerfile -t quantmesh .
FROM python:3.11-bookworm AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/quantmesh \
    && /opt/quantmesh/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM python:3.11-slim-bookworm
# KubeRay's health probes call wget. On a GPU, Triton compiles a C module against Python's headers, which the base has.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 quantmesh \
    && install -d -o quantmesh /home/quantmesh/.cache
COPY --from=build /opt/quantmesh /opt/quantmesh
# KubeRay starts a login shell, which resets PATH.
RUN ln -s /opt/quantmesh/bin/quantmesh /opt/quantmesh/bin/ray /usr/local/bin/
USER 1000
WORKDIR /home/quantmesh
ENV QUANTMESH_HOST=0.0.0.0
# Compiled kernels go beside the downloads, so that one volume keeps both.
ENV TRITON_CACHE_DIR=/home/quantmesh/.cache/triton
EXPOSE 8000 50051
ENTRYPOINT ["quantmesh"]
CMD ["--help"]
