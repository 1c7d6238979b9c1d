# Prints each message to the pods' logs.
replicas: 2
config:
  cluster: orders-dev
  etcd:
    endpoints: ["etcd:2379"]
  nsq:
    nsqd: ["nsqd-0.nsqd:4150"]
  source:
    topics: [orders]
  shards:
    count: 6
    format: packed
  handler:
    type: stdout
  log:
    format: text
resources:
  requests: {cpu: 50m, memory: 64Mi}
disruptionBudget:
  enabled: false
