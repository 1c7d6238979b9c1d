# A cluster to try on one machine. docs/deploy.md has the commands.
name: nsqshard

x-server: &server
  build:
    context: ../../scripts/servers
    dockerfile: ../../deploy/compose/servers.Dockerfile
  restart: unless-stopped

x-member: &member
  build: ../..
  restart: unless-stopped
  depends_on: [etcd, nsqd, nsqlookupd]
  volumes: ["./conf:/etc/nsqshard:ro"]    # the folder, so that a saved file is seen and reloaded
  environment:
    NSQSHARD_ADMIN__TOKEN:                # passed on if set
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  stop_grace_period: 30s                  # above drain_timeout + 10s
  healthcheck:
    test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:4180/readyz"]
    interval: 5s

services:
  etcd:
    <<: *server
    command:
      - etcd
      - --data-dir=/data/etcd
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379
      - --listen-peer-urls=http://127.0.0.1:2380
      - --auto-compaction-retention=10m
    volumes: ["etcd:/data"]

  nsqlookupd:
    <<: *server
    command:
      - nsqlookupd
      - --tcp-address=0.0.0.0:4160
      - --http-address=0.0.0.0:4161
      - --broadcast-address=nsqlookupd

  nsqd:
    <<: *server
    depends_on: [nsqlookupd]
    command:
      - nsqd
      - --data-path=/data
      - --tcp-address=0.0.0.0:4150
      - --http-address=0.0.0.0:4151
      - --broadcast-address=nsqd
      - --lookupd-tcp-address=nsqlookupd:4160
    volumes: ["nsqd:/data"]
    ports: ["127.0.0.1:4150:4150", "127.0.0.1:4151:4151"]

  a:
    <<: *member
    command: [run, --id, a]
    ports: ["127.0.0.1:4180:4180"]

  b:
    <<: *member
    command: [run, --id, b]
    ports: ["127.0.0.1:4181:4180"]

  c:
    <<: *member
    command: [run, --id, c]
    ports: ["127.0.0.1:4182:4180"]

volumes:
  etcd:
  nsqd:
