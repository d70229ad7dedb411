#!/usr/bin/env bash
# Tests one group of Go modules, and continues after a failure.
#
#   test.sh unit           the modules that need no server
#   test.sh integration    the others, on the servers named by IDEMPOTENCY_TEST_<NAME>
#
# The second prints which backends passed, and fails if one named in REQUIRE did not.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=scripts/tools.sh
. scripts/tools.sh

# needs_servers MODULE succeeds if the module's code reads a server's variable.
needs_servers() { [ "$1" != . ] && grep -rqE --include='*.go' 'IDEMPOTENCY_TEST_|/internal/testdb"' "$1"; }

# test_module MODULE FLAG... runs a module's tests. lint.sh runs go vet. Most tests wait more
# than they compute, so -parallel exceeds the number of cores.
test_module() { run_stage "test $1" go test -C "$1" -race -vet=off -count=1 -parallel 6 -timeout 40m "${@:2}" ./...; }

report_backends() {
	local name passed=() missing=() status=0
	for name in mysql mysql84 mariadb postgres postgres14 sqlite sqlserver citus tidb redis redis6 valkey cluster pgbouncer memory \
		sentinel replicated_cluster standby galera; do
		if grep -qx "$name" "$IDEMPOTENCY_TEST_REPORT"; then passed+=("$name"); else missing+=("$name"); fi
	done
	echo "backends that passed: ${passed[*]}"
	echo "backends that failed or did not run: ${missing[*]:-none}"
	for name in ${REQUIRE:-}; do
		if ! grep -qx "$name" "$IDEMPOTENCY_TEST_REPORT"; then
			echo "$name is in REQUIRE, and failed or did not run" >&2
			status=1
		fi
	done
	return $status
}

case ${1:-} in
unit)
	for module in $(list_modules); do
		needs_servers "$module" || test_module "$module"
	done
	;;
integration)
	IDEMPOTENCY_TEST_REPORT=$(mktemp)
	export IDEMPOTENCY_TEST_REPORT
	trap 'rm -f "$IDEMPOTENCY_TEST_REPORT"' EXIT
	for module in $(list_modules); do
		# One package runs at a time, because some restart the servers or change their global settings.
		if needs_servers "$module"; then test_module "$module" -p 1; fi
	done
	run_stage "test the lowest versions" scripts/test-lowest.sh
	run_stage "check the backends" report_backends
	;;
*)
	sed -n '2,7s/^# \?//p' "$0" >&2
	exit 2
	;;
esac
check_stages
