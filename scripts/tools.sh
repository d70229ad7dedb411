# shellcheck shell=bash
# Finds the programs that the tests need. Sourced by the other scripts.
# from_conda and from_debian print a program's path: the one on PATH, else one they install.

# PostgreSQL drops root before it starts, so root's tools must be readable by others.
if [ "$(id -u)" = 0 ]; then
	tools=/var/cache/idempotency
else
	tools=${XDG_CACHE_HOME:-$HOME/.cache}/idempotency
fi
PATH=$PATH:/usr/sbin

# with_lock NAME COMMAND... runs COMMAND while no other script holds the lock NAME.
with_lock() {
	mkdir -p "$tools"
	{ flock 8 && "${@:2}" 8>&-; } 8>"$tools/$1.lock"
}

# create_conda_prefix PREFIX PROGRAM PACKAGE installs PACKAGE, unless PREFIX has PROGRAM.
create_conda_prefix() {
	[ ! -x "$1/bin/$2" ] || return 0
	if ! command -v micromamba >/dev/null; then
		echo "$2 from the conda-forge package $3 is needed: install micromamba so that it can be fetched" >&2
		return 1
	fi
	echo "installing $3 from conda-forge" >&2
	micromamba create -q -y -p "$1" -c conda-forge "$3" >&2
}

# conda_install PROGRAM PACKAGE[=VERSION] prints the path of PROGRAM in that package.
conda_install() {
	local prefix=$tools/${2/=/-}
	# The marker is written last, because PROGRAM appears before the installation is complete.
	if [ ! -f "$prefix/.installed" ]; then
		with_lock conda create_conda_prefix "$prefix" "$@" && touch "$prefix/.installed" || return
	fi
	echo "$prefix/bin/$1"
}

# from_conda PROGRAM PACKAGE
from_conda() {
	command -v "$1" || conda_install "$@"
}

# find_or_install_debian FILE PACKAGE needs the lock apt.
find_or_install_debian() {
	local as_root=(env DEBIAN_FRONTEND=noninteractive)
	[ "$(id -u)" = 0 ] || as_root=(sudo "${as_root[@]}")
	if [ ! -f "$1" ] && ! command -v "$1" >/dev/null; then
		echo "installing $2 from Debian" >&2
		"${as_root[@]}" apt-get -qq update >&2 &&
			"${as_root[@]}" apt-get -qq install -y --no-install-recommends "$2" >&2 || return
	fi
	command -v "$1" || echo "$1"
}

# from_debian FILE PACKAGE takes a program's name or an absolute path.
from_debian() { with_lock apt find_or_install_debian "$@"; }

# list_modules prints the directory of every Go module. Call it from the repository's root.
list_modules() { find . -name '.?*' -prune -o -name testdata -prune -o -name go.mod -printf '%h\n' | sort; }

failed_stages=()

# run_stage NAME COMMAND... runs COMMAND and prints its duration. A failure does not end
# the script: check_stages reports it.
run_stage() {
	local start=$SECONDS status=ok
	if ! "${@:2}"; then
		status=FAILED
		failed_stages+=("$1")
	fi
	echo "== $1: $status, $((SECONDS - start)) s"
}

# check_stages fails, and names the stages, if any failed.
check_stages() {
	[ "${#failed_stages[@]}" != 0 ] || return 0
	printf 'failed: %s\n' "${failed_stages[@]}" >&2
	return 1
}
