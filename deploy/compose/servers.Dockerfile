# nsqd, nsqlookupd and etcd, at the versions that the tests run. The context is scripts/servers.
FROM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN CGO_ENABLED=0 GOBIN=/out go install tool && mv /out/server /out/etcd && mkdir /data

FROM scratch
COPY --from=build /out/ /bin/
COPY --from=build --chown=65532:65532 /data /data
ENV PATH=/bin
USER 65532:65532
