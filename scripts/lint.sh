#!/usr/bin/env bash
# Checks every Go module, the scripts and the workflow, and continues after a failure.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=scripts/tools.sh
. scripts/tools.sh

golangci_version=v2.16.0
# The linter is built from source, because it cannot check a newer Go than the one that built it.
golangci_directory=$tools/golangci-lint-$golangci_version-$(go env GOVERSION)

install_golangci() {
	[ -x "$golangci_directory/golangci-lint" ] ||
		GOBIN=$golangci_directory go install "github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$golangci_version"
}

# check_go_modules checks a copy of the tree at a fixed path. Cached findings contain absolute
# paths, so only one path may use the linter's cache. That also keeps Go's build cache valid
# for every checkout.
check_go_modules() {
	local copy=$tools/lint-source module modules
	rm -rf "$copy"
	mkdir "$copy"
	tar --create --exclude=./.git --exclude='./go.work*' . | tar --extract --directory="$copy"
	pushd "$copy" >/dev/null
	mapfile -t modules < <(list_modules)

	# With -race, the compiled dependencies are those that the tests use.
	local -x GOFLAGS GOLANGCI_LINT_CACHE=$tools/lint-cache
	GOFLAGS="$(go env GOFLAGS) -race"
	for module in "${modules[@]}"; do run_stage "go vet $module" go vet -C "$module" ./...; done

	# The linter's cache is specific to a go.mod. In one workspace it analyses each dependency once.
	go work init "${modules[@]}"
	run_stage golangci-lint "$golangci_directory/golangci-lint" run --allow-parallel-runners "${modules[@]/%//...}"
	popd >/dev/null
}

shellcheck=$(from_conda shellcheck shellcheck)
actionlint=$(from_conda actionlint actionlint)
run_stage shellcheck "$shellcheck" -x scripts/*.sh scripts/servers/* .ci/run
run_stage actionlint "$actionlint" -shellcheck "$shellcheck" .github/workflows/*.yml
run_stage "install golangci-lint" install_golangci
with_lock lint check_go_modules
check_stages
