cluster: orders
etcd:
  endpoints: ["etcd:2379"]
nsq:
  nsqd: ["nsqd:4150"]
  lookupd: ["nsqlookupd:4161"]
source:
  topics: [orders]
shards:
  count: 6
  format: packed
handler:
  type: stdout
admin:
  listen: 0.0.0.0:4180
