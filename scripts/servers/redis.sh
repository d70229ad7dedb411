# shellcheck shell=bash disable=SC2034,SC2154
# Lone Redis and Valkey servers, and what the replicated Redis set-ups have in common.

# serve_redis NAME KIND OPTION... starts a server with an append-only file, and sets url.
# KIND is redis, redis6 or valkey.
serve_redis() {
	local bin
	if [ "$2" = redis6 ]; then
		bin=$(conda_install redis-server redis-server=6.2)
	else
		bin=$(from_conda "$2-server" "$2-server")
	fi
	mkdir -p "$dir/$1"
	launch "$1" "$bin" --bind 127.0.0.1 --port "$(port "$1")" --dir "$dir/$1" --appendonly yes \
		--repl-diskless-sync-delay 0 "${@:3}"
	ln -sf "${bin%-server}-cli" "$dir/$1.cli"
	await "$1" redis "$1" dbsize
	url="redis://127.0.0.1:$(port "$1")"
}

start_redis() { serve_redis redis redis --appendfsync "${REDIS_FSYNC:-always}"; }

start_redis6() { serve_redis redis6 redis6; }

start_valkey() { serve_redis valkey valkey; }

# redis NAME COMMAND... sends a command to a Redis server and prints the reply.
redis() { "$dir/$1.cli" -e -p "$(port "$1")" "${@:2}"; }

# replies NAME TEXT COMMAND... checks that the reply to a command contains TEXT.
replies() { [[ $(redis "$1" "${@:3}") = *"$2"* ]]; }

is_primary() { replies "$1" master role; }

# has_replicas NAME COUNT checks how many replicas are up to date with a primary.
has_replicas() { is_primary "$1" && [ "$(redis "$1" info replication | grep -c state=online)" = "$2" ]; }

# cut_and_crash PRIMARY REPLICA... keeps the replicas from their primary, by giving them a
# wrong password, and kills the primary before they can catch up.
cut_and_crash() {
	local replica
	for replica in "${@:2}"; do redis "$replica" config set masterauth wrong; done
	redis "$1" client kill type replica
	sleep "$seconds"
	crash "$1"
	for replica in "${@:2}"; do redis "$replica" config set masterauth ''; done
}

# readonly_redis [NAME] makes a primary answer writes with NOREPLICAS.
readonly_redis() {
	redis "${1:-redis}" config set min-replicas-to-write 9
	sleep "$seconds"
	redis "${1:-redis}" config set min-replicas-to-write 0
}
