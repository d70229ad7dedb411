# shellcheck shell=bash disable=SC2034,SC2154
# MySQL and MariaDB, one server each.

# sql NAME STATEMENTS runs them on a MySQL or MariaDB server and prints the rows.
sql() {
	mariadb --no-defaults -h 127.0.0.1 -P "$(port "$1")" -u root -BNe "$2"
}

# The user app has no privilege beyond its database, so read_only applies to it.
schema="CREATE DATABASE IF NOT EXISTS idempotency;
CREATE USER IF NOT EXISTS app@'127.0.0.1';
GRANT ALL ON idempotency.* TO app@'127.0.0.1';"

# launch_mysql NAME PROGRAM OPTION... starts MySQL or MariaDB on a prepared data folder.
launch_mysql() {
	rm -f "$dir/$1.sock.lock" # MySQL will not start while it names a process, even a dead one not yet reaped
	from_debian mariadb mariadb-client-core
	mkdir -p "$dir/$1.tmp" # a server that starts deletes the temporary tables in its folder, even another server's
	launch "$1" "$2" --no-defaults --user="$(id -un)" --datadir="$dir/$1" --tmpdir="$dir/$1.tmp" --socket="$dir/$1.sock" \
		--bind-address=127.0.0.1 --port="$(port "$1")" --max-connections=1000 --loose-mysqlx=OFF "${@:3}"
}

# serve_mysql NAME PROGRAM OPTION... starts a lone server and sets url.
serve_mysql() {
	launch_mysql "$@"
	await "$1" grep -q "ready for connections" "$dir/$1.log"
	sql "$1" "$schema"
	url="mysql://root@127.0.0.1:$(port "$1")/idempotency"
}

# serve_mysql_version NAME VERSION starts MySQL, on a new data directory if it has none.
serve_mysql_version() {
	local bin options
	read -ra options <<<"${MYSQL_OPTIONS:-}"
	bin=$(conda_install mysqld "mysql-server=$2")
	mkdir -p "$dir/$1.tmp"
	[ -d "$dir/$1" ] || "$bin" --no-defaults --user="$(id -un)" --datadir="$dir/$1" --tmpdir="$dir/$1.tmp" --initialize-insecure
	serve_mysql "$1" "$bin" "${options[@]}"
}

start_mysql() { serve_mysql_version mysql 9; }

start_mysql84() { serve_mysql_version mysql84 8.4; }

# prepare_mariadb NAME OPTION... installs MariaDB and makes a data folder, if they are missing.
prepare_mariadb() {
	from_debian mariadbd mariadb-server-core
	from_debian my_print_defaults mariadb-client-core # mariadb-install-db calls it
	mkdir -p "$dir/$1.tmp"
	[ -d "$dir/$1" ] || mariadb-install-db --no-defaults --user="$(id -un)" --datadir="$dir/$1" --tmpdir="$dir/$1.tmp" \
		--auth-root-authentication-method=normal --skip-test-db --force "${@:2}"
}

start_mariadb() {
	prepare_mariadb mariadb
	serve_mysql mariadb mariadbd
}

readonly_mysql() { sql mysql "SET GLOBAL super_read_only = ON; DO SLEEP($seconds); SET GLOBAL read_only = OFF"; }

# readonly_mariadb [NAME]
readonly_mariadb() { sql "${1:-mariadb}" "SET GLOBAL read_only = ON; DO SLEEP($seconds); SET GLOBAL read_only = OFF"; }
