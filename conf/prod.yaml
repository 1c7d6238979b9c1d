# Scaled pods. docs/capacity.md says how to size the TTL and the recovery window for a rate.
cluster: orders
etcd:
  endpoints: ["etcd-0.etcd:2379", "etcd-1.etcd:2379", "etcd-2.etcd:2379"]
  lease_ttl: 5s                    # outlasts an etcd election
nsq:
  # The homes of the shard topics. Stored, in this order, when the cluster first starts.
  nsqd: ["nsqd-0.nsqd:4150", "nsqd-1.nsqd:4150"]
  lookupd: ["nsqlookupd-0.nsqlookupd:4161", "nsqlookupd-1.nsqlookupd:4161"]
source:
  topics: [orders]
  key: ID
  order: time                      # a key stays in order through any nsqd and any of the topics
  max_wait: 10s                    # how long a source that does not answer holds the others up
  on_missing_key: dead_letter      # kept byte for byte on orders.dead
shards:
  count: 64                        # also the most members that can consume
  format: packed                   # several messages in one, each with its source
leader_consumes: auto              # the leader only routes while a follower can consume
handler:
  type: http
  url: http://127.0.0.1:8080/      # your worker, in the same pod
  concurrency: 256                 # calls at once
  # batch: {messages: 200}         # each call is then a JSON array; see docs/batches.md
  # rate: 1000                     # messages a second, for the whole cluster
  max_attempts: 0                  # retry for ever, so that no key ever skips a message
  # For existing NSQ consumers, in place of type, url and max_attempts above:
  # type: nsq
  # listen: 127.0.0.1:4250
  # channel: billing               # the one channel that they may use
  # max_attempts: 5                # their own limit no longer fires
recovery:
  messages: 150000                 # a larger backlog is sorted on shelves in nsqd
  bytes: 256MiB
drain_timeout: 15s                 # with 10s to leave, this fits the default 30s grace period
admin:
  listen: "[::]:4180"              # set NSQSHARD_ADMIN__TOKEN to see keys and steer from the web page
log:
  format: json
