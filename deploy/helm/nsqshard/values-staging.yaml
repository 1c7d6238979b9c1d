# Production's shape at a smaller size. Needs the Prometheus operator and a metrics adapter.
config:
  cluster: orders-staging
  etcd:
    endpoints: ["etcd:2379"]
  nsq:
    nsqd: ["nsqd-0.nsqd:4150"]       # a stable name for one nsqd, never a load balancer
    lookupd: ["nsqlookupd:4161"]
  source:
    topics: [orders]
    order: time
  shards:
    count: 16
    format: packed
  handler:
    type: http
    url: http://127.0.0.1:8080/
secrets:
  adminToken: {name: nsqshard-admin, key: token}
sidecar:
  image: orders-worker:1.0.0         # yours
monitoring:
  serviceMonitor: true
  rules: true
autoscaling:
  kind: hpa
  minReplicas: 2
  maxReplicas: 5
