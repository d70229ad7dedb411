module github.com/idempotency/idempotency/examples/checkout

go 1.27.0

require (
	github.com/idempotency/idempotency v0.0.0
	github.com/stretchr/testify v1.12.1
	github.com/stripe/stripe-go/v87 v87.3.0
	golang.org/x/sync v0.25.0
	gorm.io/driver/sqlite v1.6.0
	gorm.io/gorm v1.31.2
)

require (
	github.com/cenkalti/backoff/v7 v7.1.5 // indirect
	github.com/dunglas/httpsfv v1.1.2 // indirect
	github.com/jinzhu/inflection v1.0.0 // indirect
	github.com/jinzhu/now v1.1.5 // indirect
	github.com/mattn/go-sqlite3 v1.14.58 // indirect
	github.com/shopspring/decimal v1.5.0 // indirect
	go.yaml.in/yaml/v3 v3.0.6 // indirect
	golang.org/x/text v0.45.0 // indirect
)

replace github.com/idempotency/idempotency => ../..
