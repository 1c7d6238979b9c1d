# shellcheck shell=bash
# What the hooks share. A node is written host:port.
set -euo pipefail
: "${DB_SELF:?}" "${DB_NODES:?}" "${DB_LOGIN:?}"

# sql NODE STATEMENTS [OPTION]
sql() {
  timeout --foreground 5 mariadb --defaults-file="$DB_LOGIN" --protocol=tcp --connect-timeout=1 \
    --host="${1%:*}" --port="${1##*:}" --batch --execute="$2" "${3:---skip-column-names}"
}

# counter NAME: one of this node's status variables.
counter() {
  sql "$DB_SELF" "SHOW GLOBAL STATUS LIKE '$1'" | cut -f 2
}

# position NODE [STATEMENTS to run first]: the number of the last transaction that it has written
# or received, applied or not. It takes every GTID to be in domain 0.
position() {
  sql "$1" "${2:-DO 0}; SELECT @@gtid_binlog_pos; SHOW SLAVE STATUS" --vertical |
    awk -F - '/gtid_binlog_pos:|Gtid_IO_Pos:/ && $3 > last { last = $3 } END { printf "%.0f\n", last }'
}

# replicate_from NODE. Turning semi-sync off would acknowledge any commit that still waits for a
# replica, so read_only comes first: it does not return while there is one.
replicate_from() {
  if [[ " $DB_NODES " != *" $1 "* ]]; then
    echo "$1 is not in DB_NODES" >&2
    return 1
  fi
  sql "$DB_SELF" "SET GLOBAL read_only = 1; SET GLOBAL rpl_semi_sync_master_enabled = 0; STOP SLAVE;
    CHANGE MASTER TO MASTER_HOST = '${1%:*}', MASTER_PORT = ${1##*:}, MASTER_DEMOTE_TO_SLAVE = 1;
    START SLAVE"
}
