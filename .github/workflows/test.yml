name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      # These come from compose.yaml, and make test starts the rest.
      IDEMPOTENCY_TEST_MARIADB: mysql://root@127.0.0.1:13307/idempotency
      IDEMPOTENCY_TEST_SQLSERVER: sqlserver://sa:Only-for-tests-1@127.0.0.1:11433?database=idempotency
      REQUIRE: mysql mysql84 mariadb postgres postgres14 sqlite sqlserver redis redis6 valkey cluster pgbouncer sentinel replicated_cluster standby galera
      SQLCMD: docker compose exec -T sqlserver /opt/mssql-tools18/bin/sqlcmd -b -C -U sa -P Only-for-tests-1 -Q
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0 # a test installs the contrib modules, which require an earlier commit
      - uses: actions/setup-go@v6
        with:
          go-version-file: integration/go.mod
          cache-dependency-path: "**/go.sum"
      - uses: mamba-org/setup-micromamba@v2
      - run: docker compose up --wait mariadb sqlserver
      - run: $SQLCMD 'CREATE DATABASE idempotency'
      - run: make lint
      - run: make test
      - name: Test SQL Server with READ_COMMITTED_SNAPSHOT
        run: |
          $SQLCMD 'ALTER DATABASE idempotency SET READ_COMMITTED_SNAPSHOT ON WITH ROLLBACK IMMEDIATE'
          go test -C integration -race -count=1 -parallel 4 -run '/sqlserver' .
