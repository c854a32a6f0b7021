# The Python package and its command. From the root of the repository:
#
#   docker build -f docker/python.Dockerfile -t shardfeed-python .
#
# It has NumPy but not torch. Extend it with your dataset and what that imports:
#
#   FROM shardfeed-python
#   USER 0
#   RUN pip install --no-cache-dir torch torchvision
#   USER 65534:65534
#   COPY data.py /app/
#   CMD ["serve", "train=python:/app/data.py:make"]

ARG RUST_IMAGE=rust:1-slim-trixie
# Any image with apt, pip and Python 3.10 or later.
ARG BASE_IMAGE=python:3.13-slim-trixie

FROM ${RUST_IMAGE} AS rust

# Compiling on the base itself makes the extension fit its C library.
FROM ${BASE_IMAGE} AS build
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
ENV RUSTUP_HOME=/usr/local/rustup CARGO_HOME=/usr/local/cargo PATH=/usr/local/cargo/bin:$PATH
COPY --from=rust /usr/local/rustup /usr/local/rustup
COPY --from=rust /usr/local/cargo /usr/local/cargo
WORKDIR /src
COPY . .
RUN MATURIN_PEP517_ARGS=--locked python3 -m pip install --root /out .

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
# Debian's `nobody`, by number so that Kubernetes can tell that it is not root. Unlike a number of
# our own it is in /etc/passwd, where `getpass.getuser` looks.
USER 65534:65534
# Building a dataset may take minutes. The first success ends the start period.
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m \
  CMD ["shardfeed", "health", "http://127.0.0.1:7462"]
ENTRYPOINT ["shardfeed"]
