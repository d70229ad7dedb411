#!/usr/bin/env bash
# Runs a command beside throwaway database servers on loopback.
#
#   servers.sh run COMMAND...             start the servers, run COMMAND, stop them
#   servers.sh restart NAME               inside COMMAND: kill a lone server and start it again
#   servers.sh readonly NAME [SECONDS]    inside COMMAND: refuse writes for a while
#   servers.sh switch NAME                inside COMMAND: replace a primary in the planned way
#   servers.sh kill NAME                  inside COMMAND: kill a primary, so that it is replaced
#   servers.sh cut NAME [SECONDS]         inside COMMAND: cut a primary off from its replicas, then lose it
#
# The last three are for sentinel, replicated_cluster, standby and galera. Each fault
# returns once every server is healthy again.
#
# COMMAND finds each server in IDEMPOTENCY_TEST_<NAME>. SERVERS narrows the list.
# A server whose variable is already set is not started.
set -euo pipefail
scripts=$(dirname "$(realpath "$0")")
# shellcheck source-path=SCRIPTDIR
{
	. "$scripts/tools.sh"
	. "$scripts/servers/process.sh"
	. "$scripts/servers/mysql.sh"
	. "$scripts/servers/galera.sh"
	. "$scripts/servers/postgres.sh"
	. "$scripts/servers/standby.sh"
	. "$scripts/servers/redis.sh"
	. "$scripts/servers/sentinel.sh"
	. "$scripts/servers/cluster.sh"
}

# perform ACTION NAME calls the function ACTION_NAME. What it prints is shown only if it fails.
perform() {
	output=$dir/$2.output
	"$1_$2" >"$output" 2>&1
	output=
}

# launch_one NAME starts a server, and writes its variables to $dir/NAME.env. It is meant
# to run as a background job.
launch_one() {
	trap show_failure EXIT
	perform start "$1"
	echo "IDEMPOTENCY_TEST_${1^^}=$url" >>"$dir/$1.env"
	touch "$dir/$1.started" # tests inject faults only into servers that have this file
}

# launch_all NAME... starts the servers concurrently, and exports their variables.
launch_all() {
	local name pid assignment pids=() status=0
	for name; do
		launch_one "$name" &
		pids+=($!)
	done
	for pid in "${pids[@]}"; do wait "$pid" || status=1; done
	[ $status = 0 ] || return 1
	for name; do
		while read -r assignment; do export "${assignment?}"; done <"$dir/$name.env"
	done
}

show_failure() { [ -z "${output:-}" ] || cat "$output" >&9; }

stop_all() {
	local file pid
	for pid in $(jobs -p); do kill "$pid" 2>/dev/null || true; done # servers that are still starting
	wait
	for file in "$dir"/*.pid; do
		[ ! -f "$file" ] || crash "$(basename "$file" .pid)"
	done
	rm -rf "$dir"
}

exec 9>&2
case ${1:-} in
run)
	shift
	dir=$(mktemp -d)
	chmod 755 "$dir"
	trap stop_all EXIT
	names=()
	for name in ${SERVERS:-mysql mysql84 mariadb postgres postgres14 pgbouncer redis redis6 valkey cluster sentinel replicated_cluster standby galera}; do
		variable=IDEMPOTENCY_TEST_${name^^}
		[ -z "${!variable:-}" ] || continue
		if ! declare -F "start_$name" >/dev/null; then
			echo "unknown server $name: docs/testing.md lists the names" >&2
			exit 2
		fi
		names+=("$name")
	done
	launch_all "${names[@]}"
	echo "== start ${names[*]:-no server}: ok, $SECONDS s" >&2
	IDEMPOTENCY_TEST_SERVERS=$dir "$@"
	;;
restart)
	dir=$IDEMPOTENCY_TEST_SERVERS
	trap show_failure EXIT
	crash "$2"
	perform start "$2"
	;;
readonly | switch | kill | cut)
	dir=$IDEMPOTENCY_TEST_SERVERS seconds=${3:-1}
	trap show_failure EXIT
	perform "$1" "$2"
	;;
*)
	sed -n '2,15s/^# \?//p' "$0" >&2
	exit 2
	;;
esac
