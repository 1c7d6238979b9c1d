FROM rust:1.95-bookworm AS build
RUN apt-get update \
 && apt-get install --yes --no-install-recommends busybox ca-certificates tini \
 && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/.tools \
    --mount=type=cache,target=/src/target \
    cargo build --locked --release --bin nsqshard \
 && deploy/image/make-rootfs target/release/nsqshard /rootfs

FROM scratch
COPY --from=build /rootfs/ /
ENV PATH=/usr/local/bin:/bin
USER 65532:65532
# Every command reads ./nsqshard.yaml by default, so `exec … nsqshard status` needs no flag.
WORKDIR /etc/nsqshard
EXPOSE 4180
# tini reaps the orphans that jobs, hooks and exec handlers leave to process 1.
ENTRYPOINT ["tini", "-s", "--", "nsqshard"]
CMD ["run"]
