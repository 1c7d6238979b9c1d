# shellcheck shell=bash
# Functions that run a cluster on loopback, with all its files in the folder "$dir".
# Sourced by scripts/demo and scripts/playground.

: "${dir:?set dir before sourcing this file}"
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
binary="${CARGO_TARGET_DIR:-$root/target}/release/nsqshard"
taken=" "

# Sets $port to the first free port from $1 on.
find_port() {
  port=$1
  while [[ $taken == *" $port "* ]] || (: <"/dev/tcp/127.0.0.1/$port") 2>/dev/null; do
    port=$((port + 1))
  done
  taken+="$port "
}

nsqshard() {
  "$binary" --config "$dir/nsqshard.yaml" "$@"
}

# start NAME COMMAND...: every process appends its stdout to one file, which so keeps their order.
start() {
  local name=$1
  shift
  # The folder is in each command line, so that stop can tell a reused process id.
  (exec -a "$dir/$name" "$@" </dev/null >>"$dir/deliveries.jsonl" 2>"$dir/$name.log") &
  echo $! >"$dir/$name.pid"
}

is_running() {
  [[ -f $dir/$1.pid && $(ps -ww -o args= -p "$(<"$dir/$1.pid")") == "$dir/$1"* ]]
}

is_stopped() {
  ! is_running "$1"
}

# wait_for WHAT COMMAND...
wait_for() {
  local what=$1 deadline=$((SECONDS + 40))
  shift
  until "$@" >/dev/null 2>&1; do
    if ((SECONDS > deadline)); then
      echo "Gave up waiting for $what. The logs end with:" >&2
      tail -n 3 "$dir"/*.log >&2
      return 1
    fi
    sleep 0.1
  done
}

stop() {
  local name
  for name; do
    if is_running "$name"; then kill "$(<"$dir/$name.pid")" 2>/dev/null || true; fi
  done
  for name; do
    wait_for "$name to stop" is_stopped "$name"
  done
}

stop_all() {
  stop load a b c d
  stop nsqd nsqlookupd etcd
}

start_servers() {
  local lookupd_tcp lookupd_http nsqd_tcp nsqd_http etcd peer bin="$root/.tools/bin"
  find_port 4150 && nsqd_tcp=127.0.0.1:$port
  find_port 4151 && nsqd_http=127.0.0.1:$port
  find_port 4160 && lookupd_tcp=127.0.0.1:$port
  find_port 4161 && lookupd_http=127.0.0.1:$port
  find_port 2379 && etcd=127.0.0.1:$port
  find_port 2380 && peer=http://127.0.0.1:$port

  cat >"$dir/nsqshard.yaml" <<YAML
cluster: orders
etcd:
  endpoints: ["$etcd"]
nsq:
  nsqd: [{tcp: "$nsqd_tcp", http: "$nsqd_http"}]
  lookupd: ["$lookupd_http"]
source:
  topics: [orders]
shards:
  count: 6
  format: packed
handler:
  type: stdout
YAML
  start nsqlookupd "$bin/nsqlookupd" --broadcast-address=127.0.0.1 \
    --tcp-address="$lookupd_tcp" --http-address="$lookupd_http"
  start etcd "$bin/etcd" --data-dir="$dir/etcd" --auto-compaction-retention=10m \
    --listen-client-urls="http://$etcd" --advertise-client-urls="http://$etcd" \
    --listen-peer-urls="$peer" --initial-advertise-peer-urls="$peer" --initial-cluster="default=$peer"
  # nsqd would try a missing lookupd again only after 15 s.
  wait_for nsqlookupd grep -q "TCP: listening" "$dir/nsqlookupd.log"
  start nsqd "$bin/nsqd" --broadcast-address=127.0.0.1 --data-path="$dir" \
    --tcp-address="$nsqd_tcp" --http-address="$nsqd_http" --lookupd-tcp-address="$lookupd_tcp"
  wait_for nsqd grep -q "HTTP: listening" "$dir/nsqd.log"
  wait_for etcd nsqshard status
  echo "nsqd is on $nsqd_tcp (HTTP $nsqd_http), nsqlookupd on $lookupd_http and etcd on $etcd."
}

start_member() {
  find_port 4180
  start "$1" "$binary" --config "$dir/nsqshard.yaml" run --id "$1" --admin "127.0.0.1:$port"
}

# Whether there are $1 followers, which between them own every shard, and each at least one.
is_settled() {
  nsqshard status | awk -v followers="$1" '
    $2 == "leader" && $3 == "-" { leaders++ }
    $2 == "follower" && $3 != "-" { busy++ }
    $1 ~ /^[0-9]+$/ && $2 != "-" { owned++ }
    END { exit !(leaders == 1 && busy == followers && owned == 6) }'
}

start_cluster() {
  start_servers
  start_member a
  wait_for "a leader" grep -q "elected leader" "$dir/a.log"
  start_member b
  start_member c
  wait_for "the shards to be owned" is_settled 2
}
