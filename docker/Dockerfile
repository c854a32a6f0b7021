# The binary alone, for datasets made of files. From the root of the repository:
#
#   docker build -f docker/Dockerfile -t shardfeed .

# The C library of BASE_IMAGE must be no older than that of RUST_IMAGE.
ARG RUST_IMAGE=rust:1-slim-trixie
ARG BASE_IMAGE=debian:trixie-slim

FROM ${RUST_IMAGE} AS build
WORKDIR /src
COPY . .
# The certificate authorities are for S3.
RUN cargo build --release --locked --bin shardfeed \
 && install -D target/release/shardfeed /out/usr/local/bin/shardfeed \
 && install -D -m 644 /etc/ssl/certs/ca-certificates.crt /out/etc/ssl/certs/ca-certificates.crt

FROM ${BASE_IMAGE}
COPY --from=build /out /
# A new volume that is mounted here takes its owner.
RUN install -d -o 65534 -g 65534 /var/cache/shardfeed
# The config's `listen` wins over this. Its `admin` does not, because the health check asks there.
ENV SHARDFEED_DEFAULT_LISTEN=0.0.0.0:7461 SHARDFEED_ADMIN=0.0.0.0:7462
# Libraries write their caches there. /tmp can be written by any user, and is a volume under a
# read-only root.
ENV HOME=/tmp
EXPOSE 7461 7462
# Debian's `nobody`, by number so that Kubernetes can tell that it is not root.
USER 65534:65534
# Indexing many files may take minutes. The first success ends the start period.
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m \
  CMD ["shardfeed", "health", "http://127.0.0.1:7462"]
ENTRYPOINT ["shardfeed"]
