# One member runs beside each database, from this folder, with these in its environment:
#   NSQSHARD_LEADERSHIP__ADVERTISE  this node, as host:port
#   DB_SELF                         the same, for the hooks
#   DB_NODES                        all three nodes, with spaces between
#   DB_LOGIN                        an option file with the user and password of users.sql
cluster: mariadb
etcd:
  endpoints: ["127.0.0.1:2379"]
  lease_ttl: 4s
leadership:
  probe: {run: [hooks/probe], interval: 250ms, failures: 3}
  rank: [hooks/rank]
  on_promote: [hooks/promote]
  on_demote: [hooks/demote]
  on_follow: [hooks/follow]
  demote_timeout: 500ms # every failover from a dead host waits this long
  state_file: /var/lib/nsqshard/mariadb.state
