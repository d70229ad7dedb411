# shellcheck shell=bash disable=SC2034,SC2154
# Starts, awaits and kills the servers' processes. A process called NAME keeps its port,
# process ID and log in $dir/NAME.port, NAME.pid and NAME.log.

unprivileged=()
[ "$(id -u)" != 0 ] || unprivileged=(setpriv --reuid=nobody --regid=nogroup --clear-groups)

listening() { (exec 3<>"/dev/tcp/127.0.0.1/$1") 2>/dev/null; }

# port NAME prints the port of NAME, choosing one below the ephemeral range on first use.
port() {
	local p
	while [ ! -f "$dir/$1.port" ]; do
		p=$((20000 + RANDOM % 12000))
		# mkdir claims the port atomically, because servers start concurrently.
		if ! listening "$p" && mkdir "$dir/port-$p" 2>/dev/null; then echo "$p" >"$dir/$1.port"; fi
	done
	echo "$(<"$dir/$1.port")"
}

# name_at PORT prints the name of the process that has PORT.
name_at() { basename "$(grep -lx "$1" "$dir"/*.port)" .port; }

# next_of NAME... prints the first name, then on each later call the one after it.
next_of() {
	echo >>"$dir/$1.turns"
	shift $((($(wc -l <"$dir/$1.turns") - 1) % $#))
	echo "$1"
}

# launch NAME COMMAND... starts a server in the background.
launch() {
	local name=$1
	shift
	: >"$dir/$name.log"
	(
		cd "$dir" || exit
		"$@" >>"$name.log" 2>&1 </dev/null 9>&- &
		echo $! >"$name.pid"
	)
}

# await NAME COMMAND... waits until COMMAND succeeds, for as long as NAME runs.
await() {
	local name=$1 deadline=$((SECONDS + 120))
	shift
	until "$@" >/dev/null 2>&1; do
		if ((SECONDS > deadline)) || ! kill -0 "$(<"$dir/$name.pid")" 2>/dev/null; then
			echo "gave up waiting for: $*. The log of $name ends with:" >&2
			tail -n 40 "$dir/$name.log" >&2
			return 1
		fi
		sleep 0.25
	done
}

# A process keeps its files and locks until its last thread has ended.
ended() { [ ! -d "/proc/$1" ] || ! grep -qs '^State:.[A-Y]' "/proc/$1"/task/*/status; }

# crash NAME kills a server and its children without letting them flush.
crash() {
	local pid pids
	pid=$(<"$dir/$1.pid")
	kill -STOP "$pid" 2>/dev/null || return 0
	while grep -qs '^State:.[RSD]' "/proc/$pid/status"; do sleep 0.01; done # it may be in the middle of a fork
	mapfile -t pids < <(pgrep -P "$pid")
	kill -KILL "$pid" "${pids[@]}" 2>/dev/null || true
	for pid in "$pid" "${pids[@]}"; do
		until ended "$pid"; do sleep 0.05; done
	done
	while listening "$(port "$1")"; do sleep 0.05; done
}

# shut_down NAME SIGNAL asks a server to stop, and waits until it has.
shut_down() {
	local pid
	pid=$(<"$dir/$1.pid")
	kill "-$2" "$pid"
	await "$1" ended "$pid" || ended "$pid"
}
