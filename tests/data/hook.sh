#!/bin/sh
# Usage: hook.sh FOLDER HOOK
# Every leadership hook of the tests. It notes its calls in FOLDER/journal. It waits while the file
# MEMBER.HOOK.hold is in FOLDER, fails if MEMBER.HOOK.fail or .fail-once is, and prints .print.
cd "$1" || exit
hook=$2
switch=$NSQSHARD_MEMBER.$hook

note() {
  echo "$NSQSHARD_MEMBER $hook $1 $NSQSHARD_EPOCH $NSQSHARD_LEADER $NSQSHARD_LEADER_ADDRESS" >>journal
}

[ -z "$NSQSHARD_PROMOTED" ] || note promoted
note starts
while [ -e "$switch.hold" ]; do
  note waits
  sleep 0.05
done
if [ -e "$switch.fail" ] || [ -e "$switch.fail-once" ]; then
  rm -f "$switch.fail-once"
  note fails
  echo "told to fail" >&2
  exit 1
fi
if [ -e "$switch.print" ]; then
  cat "$switch.print"
fi
note ends
