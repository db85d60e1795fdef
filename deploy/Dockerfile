# From the project's root: docker build -f deploy/Dockerfile -t kvd:0.2.0 .
FROM python:3.11-slim-bookworm AS build
WORKDIR /src
COPY pyproject.toml setup.py README.md LICENSE ./
COPY kvd kvd
# This also compiles the daemon's loops, for every processor of the image's architecture.
RUN python -m venv /opt/kvd && /opt/kvd/bin/pip install --no-cache-dir .

FROM python:3.11-slim-bookworm
# UCX loads these on a host with RDMA.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ibverbs-providers librdmacm1 \
    && rm -rf /var/lib/apt/lists/*
RUN groupadd --gid 9477 kvd \
    && useradd --uid 9477 --gid kvd --home-dir /var/cache/kvd kvd \
    && install -d -o kvd -g kvd -m 0750 /run/kvd /var/cache/kvd
COPY --from=build /opt/kvd /opt/kvd
ENV PATH=/opt/kvd/bin:$PATH \
    HOME=/var/cache/kvd \
    CACHE_DIRECTORY=/var/cache/kvd \
    KVD_SOCKET=/run/kvd/kvd.sock \
    KVD_METRICS_LISTEN=:9477
USER 9477:9477
EXPOSE 9477
ENTRYPOINT ["kvd"]
CMD ["serve"]
