# One machine, with every server on its default port. docs/configuration.md lists all settings.
cluster: orders                    # etcd keys live under /nsqshard/orders/
etcd:
  endpoints: ["127.0.0.1:2379"]
  lease_ttl: 2s                    # the quickest failover; too short for a three-node etcd
nsq:
  nsqd: ["127.0.0.1:4150"]         # the HTTP port is the next one up
source:
  topics: [orders]
  key: ID                          # the JSON field that names a message's key
shards:
  count: 6
  format: packed                   # several messages in one, each with its source
handler:
  type: stdout                     # one JSON line per message
admin:
  listen: 127.0.0.1:4180           # give each further member its own with --admin
