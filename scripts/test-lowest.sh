#!/usr/bin/env bash
# Runs the Redis and MySQL suites on the lowest versions of GORM and the drivers that the
# core's go.mod allows. The integration module itself may require newer ones.
set -euo pipefail
cd "$(dirname "$0")/.."

versions() {
	go list -C "$1" -m -f '{{.Path}}@{{.Version}}' gorm.io/gorm gorm.io/driver/mysql github.com/go-sql-driver/mysql github.com/redis/go-redis/v9
}
lowest=$(versions .)
tested=$(versions integration)
if [ "$lowest" = "$tested" ]; then
	echo "the integration tests already run on the lowest versions"
	exit
fi

directory=$(mktemp -d)
trap 'rm -rf "$directory"' EXIT
cp integration/go.mod "$directory"
sort -u go.sum integration/go.sum >"$directory/go.sum"
for module in $lowest; do
	echo "testing with $module"
	go mod edit -replace "${module%@*}=$module" "$directory/go.mod"
done

unset IDEMPOTENCY_TEST_{POSTGRES,POSTGRES14,MYSQL84,PGBOUNCER,SQLSERVER,REPORT}
go test -C integration -modfile "$directory/go.mod" -mod=mod -count=1 -parallel 4 -run 'Conformance|Redis' -skip '/(sqlite|memory)' .
