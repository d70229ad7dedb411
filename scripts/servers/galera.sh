# shellcheck shell=bash disable=SC2034,SC2154
# A MariaDB Galera cluster of three nodes, all of which take writes. The faults strike
# each node in turn.

galera_nodes=(galera1 galera2 galera3)
galera_library=/usr/lib/galera/libgalera_smm.so

# launch_galera NAME OPTION... starts a node. One that joins gets its data from wsrep_sst_copy.
launch_galera() {
	local node peers=
	for node in "${galera_nodes[@]}"; do peers+=,127.0.0.1:$(port "$node-group"); done
	local options=(
		"gmcast.listen_addr=tcp://127.0.0.1:$(port "$1-group")" "ist.recv_addr=127.0.0.1:$(port "$1-ist")"
		gcache.size=32M gcache.recover=no pc.recovery=no
		# A lost node is noticed in two seconds instead of five.
		evs.keepalive_period=PT0.3S evs.inactive_check_period=PT0.2S evs.suspect_timeout=PT2S
	)
	mkdir -p "$dir/$1"
	PATH=$scripts/servers:$PATH launch_mysql "$1" mariadbd --innodb-log-file-size=16M --binlog-format=ROW \
		--innodb-autoinc-lock-mode=2 --wsrep-on=ON --wsrep-provider="$galera_library" --wsrep-sst-method=copy \
		--wsrep-cluster-name="$(basename "$dir")" --wsrep-cluster-address="gcomm://${peers#,}" --wsrep-node-name="$1" \
		--wsrep-node-address="127.0.0.1:$(port "$1-group")" --wsrep-provider-options="$(IFS=';' && echo "${options[*]}")" "${@:2}"
}

# galera_has NAME VARIABLE VALUE checks one of a node's status variables.
galera_has() { [ "$(sql "$1" "SHOW GLOBAL STATUS LIKE 'wsrep_$2'" | cut -f2)" = "$3" ]; }

await_galera() {
	local node
	for node; do
		await "$node" galera_has "$node" cluster_size $#
		await "$node" galera_has "$node" local_state_comment Synced
	done
}

start_galera() {
	from_debian "$galera_library" galera-4
	prepare_mariadb galera1 --innodb-log-file-size=16M
	launch_galera galera1 --wsrep-new-cluster
	await_galera galera1
	sql galera1 "$schema"
	launch_galera galera2
	await_galera galera2 galera1
	launch_galera galera3
	await_galera galera3 galera2 galera1
	url="mysql://root@127.0.0.1:$(port galera1)/idempotency"
	echo "IDEMPOTENCY_TEST_GALERA_NODES=127.0.0.1:$(port galera1) 127.0.0.1:$(port galera2) 127.0.0.1:$(port galera3)" >"$dir/galera.env"
}

# rejoin_galera NAME waits until the others have gone on without a stopped node, and starts it again.
rejoin_galera() {
	local node others=()
	for node in "${galera_nodes[@]}"; do [ "$node" = "$1" ] || others+=("$node"); done
	await_galera "${others[@]}"
	launch_galera "$1"
	await_galera "$1" "${others[@]}"
}

switch_galera() {
	local node
	node=$(next_of "${galera_nodes[@]}")
	shut_down "$node" TERM
	rejoin_galera "$node"
}

kill_galera() {
	local node
	node=$(next_of "${galera_nodes[@]}")
	crash "$node"
	rejoin_galera "$node"
}

cut_galera() {
	local node
	node=$(next_of "${galera_nodes[@]}")
	sql "$node" "SET GLOBAL wsrep_provider_options = 'gmcast.isolate=1'"
	sleep "$seconds"
	crash "$node"
	rejoin_galera "$node"
}

readonly_galera() { readonly_mariadb "$(next_of "${galera_nodes[@]}")"; }
