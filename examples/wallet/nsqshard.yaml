# run.py sets the addresses, through NSQSHARD_* variables.
cluster: wallet
etcd:
  endpoints: ["127.0.0.1:2379"]
  lease_ttl: 3s
nsq:
  nsqd: ["127.0.0.1:4150"]
  lookupd: ["127.0.0.1:4161"]
source:
  topics: [deposits, payments]
  key: customer
  order: time                      # a customer's events come through any nsqd and either topic
shards:
  count: 6
  format: packed
handler:
  type: http
  url: http://127.0.0.1:8080/
  concurrency: 4                   # SQLite has one writer
  max_backoff: 1s
