# Production's shape at a smaller size. docs/configuration.md lists all settings.
cluster: orders-staging
etcd:
  endpoints: ["etcd:2379"]
nsq:
  nsqd: ["nsqd-0.nsqd:4150"]       # a stable name for one nsqd, never a load balancer
  lookupd: ["nsqlookupd:4161"]     # finds every nsqd that holds a source topic
source:
  topics: [orders]
  order: time                      # a key stays in order through any of those nsqds
shards:
  count: 16
  format: packed
handler:
  type: http
  url: http://127.0.0.1:8080/      # your worker, in the same pod
admin:
  listen: "[::]:4180"              # reachable by the kubelet's probes and by Prometheus
log:
  format: json
