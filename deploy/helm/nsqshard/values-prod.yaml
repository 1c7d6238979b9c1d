# Needs the Prometheus operator and KEDA.
config:
  cluster: orders
  etcd:
    endpoints: ["etcd-0.etcd:2379", "etcd-1.etcd:2379", "etcd-2.etcd:2379"]
    user: nsqshard
  nsq:
    nsqd: ["nsqd-0.nsqd:4150", "nsqd-1.nsqd:4150"]
    lookupd: ["nsqlookupd-0.nsqlookupd:4161", "nsqlookupd-1.nsqlookupd:4161"]
  source:
    topics: [orders]
    order: time
  shards:
    count: 64
    format: packed
  handler:
    type: http
    url: http://127.0.0.1:8080/
    concurrency: 256
secrets:
  adminToken: {name: nsqshard-admin, key: token}
  etcdPassword: {name: nsqshard-etcd, key: password}
tls:
  etcd: {name: nsqshard-etcd-tls, mutual: true}
sidecar:
  image: orders-worker:1.0.0         # yours
  resources:
    requests: {cpu: 500m, memory: 256Mi}
resources:
  requests: {cpu: "1", memory: 1Gi}
spreadOver: [kubernetes.io/hostname, topology.kubernetes.io/zone]
monitoring:
  serviceMonitor: true
  rules: true
  dashboard: true
autoscaling:
  kind: keda
  maxReplicas: 32
  prometheusUrl: http://prometheus-operated.monitoring:9090
