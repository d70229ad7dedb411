# shellcheck shell=bash disable=SC2034,SC2154
# PostgreSQL in the newest and the oldest supported version, and PgBouncer in front of the newest.

postgres_version=18

find_pg_program() { conda_install "$1" "postgresql=$postgres_version"; }

# pg PROGRAM ARGUMENT... runs one of PostgreSQL's programs in $dir.
pg() { (cd "$dir" && "${unprivileged[@]}" "$(find_pg_program "$1")" "${@:2}"); }

# pg_sql NAME STATEMENT... runs them on a server and prints the rows.
pg_sql() {
	local statements=("${@:2}")
	pg psql -XAtq -v ON_ERROR_STOP=1 -h 127.0.0.1 -p "$(port "$1")" -U postgres "${statements[@]/#/--command=}"
}

# pg_set NAME SETTING VALUE changes a setting of a running server, for open sessions too.
pg_set() { pg_sql "$1" "ALTER SYSTEM SET $2 = '$3'" "SELECT pg_reload_conf()"; }

# empty_folder NAME makes a data folder that PostgreSQL accepts.
empty_folder() {
	rm -rf "${dir:?}/$1"
	mkdir -m 700 "$dir/$1"
	[ "$(id -u)" != 0 ] || chown nobody "$dir/$1"
}

# serve_postgres NAME OPTION... starts a server, on a new database if it has none.
serve_postgres() {
	local bin
	bin=$(find_pg_program postgres)
	if [ ! -d "$dir/$1" ]; then
		empty_folder "$1"
		pg initdb -D "$1" -U postgres -A trust -E UTF8 --locale=C --no-sync
	fi
	rm -f "$dir/$1/postmaster.pid"
	launch "$1" "${unprivileged[@]}" "$bin" -D "$dir/$1" -h 127.0.0.1 -p "$(port "$1")" -k '' -N 500 "${@:2}"
	await "$1" pg pg_isready -h 127.0.0.1 -p "$(port "$1")" -U postgres
}

# start_postgres [NAME]
start_postgres() {
	serve_postgres "${1:-postgres}"
	url="postgres://postgres@127.0.0.1:$(port "${1:-postgres}")/postgres?sslmode=disable"
}

start_postgres14() { postgres_version=14 start_postgres postgres14; }

# readonly_postgres [NAME]
readonly_postgres() {
	pg_set "${1:-postgres}" default_transaction_read_only on
	sleep "$seconds"
	pg_set "${1:-postgres}" default_transaction_read_only off
}

start_pgbouncer() {
	local bin
	bin=$(from_debian pgbouncer pgbouncer)
	[ -f "$dir/pgbouncer_postgres.pid" ] || serve_postgres pgbouncer_postgres
	cat >"$dir/pgbouncer.ini" <<-INI
		[databases]
		postgres = host=127.0.0.1 port=$(port pgbouncer_postgres) user=postgres
		[pgbouncer]
		listen_addr = 127.0.0.1
		listen_port = $(port pgbouncer)
		unix_socket_dir =
		auth_type = any
		pool_mode = transaction
		default_pool_size = 40
		max_client_conn = 500
	INI
	chmod a+r "$dir/pgbouncer.ini"
	launch pgbouncer "${unprivileged[@]}" "$bin" "$dir/pgbouncer.ini"
	await pgbouncer listening "$(port pgbouncer)"
	url="postgres://postgres@127.0.0.1:$(port pgbouncer)/postgres?sslmode=disable&default_query_exec_mode=simple_protocol"
}
