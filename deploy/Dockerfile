# The image for kubernetes.yaml and compose.yaml. Build it from the repository's root:
#
#   docker build -f deploy/Dockerfile -t unisono-elastic .
#
# A rank needs no library but libc, no /dev/shm, and no privilege.
FROM rust:1-trixie AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --bin unisono --example elastic

FROM debian:trixie-slim
COPY --from=build /source/target/release/unisono /source/target/release/examples/elastic /usr/local/bin/
USER 65534
