# One member with no etcd, beside an nsqd on its default ports:
#   nsqshard run --standalone --config conf/standalone.yaml
cluster: orders
nsq:
  nsqd: ["127.0.0.1:4150"]
source:
  topics: [orders]
shards:
  count: 6
  format: packed
handler:
  type: stdout
