.PHONY: help test-quick test-server test test-unit test-integration lint
.PHONY: soak soak-failovers soak-flows soak-ledger soak-models microbench bench bench-slow-disk

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-18s %s\n", $$1, $$2 }' Makefile

test-quick: ## Test the core module, with no server and no race detector
	go test -short -parallel 8 $(ARGS) ./...

test-server: ## Run the integration tests on one server: make test-server SERVER=postgres ARGS="-run Conformance"
	SERVERS="$(or $(SERVER),$(error set SERVER to a name from docs/testing.md, such as SERVER=postgres))" \
		scripts/servers.sh run go test -C integration -count=1 -p 1 -parallel 4 ./... $(ARGS)

test: ## Run test-unit and test-integration concurrently
	@$(MAKE) --no-print-directory --keep-going --jobs=2 test-unit test-integration

test-unit: ## Test every module that needs no server, with the race detector
	scripts/test-env.sh scripts/test.sh unit

test-integration: ## Start every server, and test the modules that use them, with the race detector
	scripts/test-env.sh scripts/servers.sh run scripts/test.sh integration

# The low priority keeps the linters from starving concurrent tests.
lint: ## Run go vet, golangci-lint, shellcheck and actionlint
	nice -n 19 scripts/lint.sh

# Each prerequisite starts its own servers, so make -j can run them concurrently.
soak: soak-failovers soak-flows soak-ledger soak-models ## Run the long fault-injection tests

SOAK = scripts/servers.sh run go test -C integration -count=1 -v -timeout 2h -parallel 4 ./proof -soak $(ARGS) -run

soak-failovers: ## Run 51 failovers on each replicated setup
	SERVERS="sentinel replicated_cluster standby galera" $(SOAK) 'Failover|Galera'

soak-flows: ## Run 20,000 flows under 1,000 faults on each SQL backend
	SERVERS="mysql mariadb postgres" $(SOAK) 'FlowsUnderFaults|TestStart_|TestAwait_'

soak-ledger: ## Run 100,000 keys under 1,000 faults on each backend
	SERVERS="mysql mariadb postgres redis" $(SOAK) LedgerUnderFaults

soak-models: ## Check linearizability, and compare each backend with the in-memory one
	SERVERS="mysql mariadb postgres redis" $(SOAK) 'Linearizable|AsMemoryDoes'

# Redis syncs its append-only file once a second here, which is its default.
WITH_BENCH_SERVERS = SERVERS="$${SERVERS:-mysql mariadb postgres redis}" REDIS_FSYNC=everysec scripts/servers.sh run

microbench: ## Run the Benchmark functions, for benchstat: make microbench >new.txt
	@$(WITH_BENCH_SERVERS) go test -C integration ./microbench -run '^$$' -bench . -count 6 -timeout 1h $(ARGS)

bench: ## Compare each call with its baseline, as in docs/performance.md
	$(WITH_BENCH_SERVERS) go run -C integration ./bench $(ARGS)

bench-slow-disk: ## Run a part of bench with 2 ms of added latency for each disk sync (needs strace)
	SERVERS="mysql mariadb postgres" strace -f -qq --seccomp-bpf -o /dev/null \
		-e trace=fsync,fdatasync -e inject=fsync,fdatasync:delay_exit=2000 \
		scripts/servers.sh run go run -C integration ./bench -run ^slow-disk/ $(ARGS)
