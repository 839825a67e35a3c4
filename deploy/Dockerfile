# usrun on Debian, as an unprivileged user. From the top of the checkout:
#
#   docker build -f deploy/Dockerfile -t usrun .
#
# With `--platform linux/arm64` on x86-64, usrun is cross-compiled and only the last stage is emulated.
# Sandboxes see this image's programs, so add your toolchains in an image built on it.
ARG BUILDER=docker.io/library/rust:1-bookworm
ARG BASE=docker.io/library/debian:bookworm-slim

FROM --platform=${BUILDPLATFORM} ${BUILDER} AS build
ARG TARGETARCH
WORKDIR /source
COPY . .
RUN if [ "$TARGETARCH" = arm64 ]; then scripts/for-arm64 scripts/build-deb /packages; \
    else scripts/build-deb /packages; fi

FROM ${BASE}
COPY --from=build /packages /packages
RUN apt-get update \
    && apt-get install -y --no-install-recommends /packages/usrun_*.deb ca-certificates curl git \
    && rm -rf /packages /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home usrun \
    && install -d -o usrun -g usrun -m 700 /var/lib/usrun \
    && install -d -o usrun -g usrun /project
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
ENV USRUN_HOME=/var/lib/usrun
WORKDIR /project
ENTRYPOINT ["usrun"]
CMD ["--help"]
