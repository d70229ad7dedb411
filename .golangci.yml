version: "2"

linters:
  default: standard
  enable: [depguard, errorlint, gocritic, gosec, nolintlint, revive, testifylint]
  settings:
    testifylint:
      disable: [require-error] # it cannot see that WaitGroup.Go starts a goroutine
    gosec:
      excludes:
        - G104 # errcheck covers it, and knows that a strings.Builder cannot fail
        - G115 # stored formats convert between integer sizes on purpose
        - G404 # math/rand picks jitter and test input; tokens use crypto/rand
    depguard:
      # Imports point down the table in docs/architecture.md.
      rules:
        drivers:
          files: [$all, "!$test", "!**/cmd/**", "!**/examples/**", "!**/integration/**"]
          deny:
            - {pkg: gorm.io/driver, desc: an application links only its own driver}
        contrib:
          files: ["**/contrib/**", "!$test"]
          deny:
            - {pkg: github.com/idempotency/idempotency/internal, desc: a contrib module uses only public packages}
        # The packages below list all that they may import, so that an application compiles
        # no driver, Redis, gRPC or OpenTelemetry that it does not use.
        root:
          files: ["${config-path}/*.go", "!$test"]
          allow:
            - $gostd
            - gorm.io/gorm
            - github.com/idempotency/idempotency/internal
            - github.com/idempotency/idempotency/repository$
            - github.com/idempotency/idempotency/model
        flow:
          files: ["**/internal/flow/**", "!$test"]
          allow:
            - $gostd
            - gorm.io/gorm
            - golang.org/x/sync
            - github.com/cenkalti/backoff
            - github.com/idempotency/idempotency/internal/engine
            - github.com/idempotency/idempotency/internal/batch
            - github.com/idempotency/idempotency/internal/retry
            - github.com/idempotency/idempotency/internal/sqltx$
            - github.com/idempotency/idempotency/internal/strictjson
            - github.com/idempotency/idempotency/repository$
            - github.com/idempotency/idempotency/model
        engine:
          files: ["**/internal/engine/**", "!$test"]
          allow:
            - $gostd
            - gorm.io/gorm
            - golang.org/x/sync
            - github.com/cenkalti/backoff
            - github.com/idempotency/idempotency/internal/batch
            - github.com/idempotency/idempotency/internal/retry
            - github.com/idempotency/idempotency/internal/sqltx$
            - github.com/idempotency/idempotency/repository$
            - github.com/idempotency/idempotency/model
        leaves:
          files: ["**/internal/batch/**", "**/internal/strictjson/**", "!$test"]
          allow:
            - $gostd
            - golang.org/x/sync
        repository:
          files: ["${config-path}/repository/*.go", "**/repository/memrepo/**", "!$test"]
          allow:
            - $gostd
            - gorm.io/gorm
            - golang.org/x/sync
            - github.com/idempotency/idempotency/internal/retry
            - github.com/idempotency/idempotency/internal/sqlconn
            - github.com/idempotency/idempotency/internal/sqltx
            - github.com/idempotency/idempotency/repository$
            - github.com/idempotency/idempotency/automigrate
            - github.com/idempotency/idempotency/dialect
            - github.com/idempotency/idempotency/model
        redisrepo:
          files: ["**/repository/redisrepo/**", "!$test"]
          allow:
            - $gostd
            - github.com/redis/go-redis
            - golang.org/x/sync
            - github.com/idempotency/idempotency/internal/retry
            - github.com/idempotency/idempotency/repository$
            - github.com/idempotency/idempotency/model
        automigrate:
          files: ["**/automigrate/**", "!$test"]
          allow:
            - $gostd
            - gorm.io/gorm
            - github.com/idempotency/idempotency/internal/retry
            - github.com/idempotency/idempotency/internal/sqlconn
            - github.com/idempotency/idempotency/dialect
            - github.com/idempotency/idempotency/model
        sqltx:
          files: ["**/internal/sqltx/**", "!$test"]
          allow:
            - $gostd
            - gorm.io/gorm
            - golang.org/x/sync
            - github.com/idempotency/idempotency/internal/retry
            - github.com/idempotency/idempotency/internal/sqltx
            - github.com/idempotency/idempotency/internal/sqlconn
            - github.com/idempotency/idempotency/dialect
            - github.com/idempotency/idempotency/model
        sqlconn:
          files: ["**/internal/sqlconn/**", "!$test"]
          allow:
            - $gostd
            - gorm.io/gorm
            - golang.org/x/sync
            - github.com/idempotency/idempotency/internal/retry
            - github.com/idempotency/idempotency/internal/sqltx/pgxconn
            - github.com/idempotency/idempotency/dialect
            - github.com/idempotency/idempotency/model
        dialect:
          files: ["**/dialect/**", "!$test"]
          allow: [$gostd, gorm.io/gorm, github.com/idempotency/idempotency/model]
        model:
          files: ["**/model/**", "!$test"]
          allow: [$gostd, gorm.io/gorm]
  exclusions:
    presets: [std-error-handling]
    rules:
      - path: _test\.go
        linters: [gosec]

formatters:
  enable: [gofumpt]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
