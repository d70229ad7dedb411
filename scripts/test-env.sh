#!/usr/bin/env bash
# Runs a command in the environment of the full test suite. Do not use it for benchmarks.
set -euo pipefail

# The programs that tests build get the race detector too, so each package is compiled once.
GOFLAGS="$(go env GOFLAGS) -race"
export GOFLAGS
export GORACE="atexit_sleep_ms=0 ${GORACE:-}" # the default adds a second to each process

# These save MySQL about a third of its processor time. make soak keeps the defaults.
export MYSQL_OPTIONS="--skip-log-bin --performance-schema=OFF --innodb-log-writer-threads=OFF --innodb-spin-wait-delay=0"

# No test simulates a power failure, so data files need no disk.
free_bytes=$(findmnt --first-only --noheadings --bytes --output AVAIL --options nonoexec /dev/shm || true)
if [ -z "${TMPDIR:-}" ] && ((${free_bytes:-0} > 6 << 30)); then
	export TMPDIR=/dev/shm
fi

exec "$@"
