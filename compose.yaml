# The main servers in containers, SQL Server among them. Each URL is like those in the workflow.
services:
  mysql:
    image: mysql:9
    command: --max-connections=1000
    environment: {MYSQL_ALLOW_EMPTY_PASSWORD: "yes", MYSQL_DATABASE: idempotency}
    ports: ["127.0.0.1:13306:3306"]
    healthcheck: &health
      test: mysqladmin ping -h 127.0.0.1
      interval: 2s
      retries: 90
  mariadb:
    image: mariadb:10.11
    command: --max-connections=1000
    environment: {MARIADB_ALLOW_EMPTY_ROOT_PASSWORD: "yes", MARIADB_DATABASE: idempotency}
    ports: ["127.0.0.1:13307:3306"]
    healthcheck:
      <<: *health
      test: healthcheck.sh --connect --innodb_initialized
  postgres:
    image: postgres:18
    command: -N 500
    environment: {POSTGRES_HOST_AUTH_METHOD: trust}
    ports: ["127.0.0.1:15432:5432"]
    healthcheck:
      <<: *health
      test: pg_isready -h 127.0.0.1 -U postgres
  redis:
    image: redis:8
    command: --appendonly yes --appendfsync always
    ports: ["127.0.0.1:16379:6379"]
    healthcheck:
      <<: *health
      test: redis-cli ping
  sqlserver:
    image: mcr.microsoft.com/mssql/server:2022-latest
    environment: {ACCEPT_EULA: "Y", MSSQL_SA_PASSWORD: Only-for-tests-1}
    ports: ["127.0.0.1:11433:1433"]
    healthcheck:
      <<: *health
      test: /opt/mssql-tools18/bin/sqlcmd -C -U sa -P Only-for-tests-1 -Q "SELECT 1"
  citus: # IDEMPOTENCY_TEST_CITUS=postgres://postgres@127.0.0.1:15433/postgres?sslmode=disable
    image: citusdata/citus:15.0
    command: -N 500 -c max_prepared_transactions=1000
    environment: {POSTGRES_HOST_AUTH_METHOD: trust}
    ports: ["127.0.0.1:15433:5432"]
    healthcheck:
      <<: *health
      test: pg_isready -h 127.0.0.1 -U postgres
  tidb: # IDEMPOTENCY_TEST_TIDB=mysql://root@127.0.0.1:14000/test
    image: pingcap/tidb:v8.5.8
    ports: ["127.0.0.1:14000:4000"]
    healthcheck:
      <<: *health
      test: curl -fs http://127.0.0.1:10080/status
