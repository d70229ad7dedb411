module github.com/idempotency/idempotency/contrib/idemecho

go 1.27.0

require (
	github.com/labstack/echo/v5 v5.5.0
	github.com/idempotency/idempotency v0.0.0-20270109184400-24bdf2981d60
	gorm.io/gorm v1.31.2
)

require (
	github.com/cenkalti/backoff/v7 v7.1.5 // indirect
	github.com/dunglas/httpsfv v1.1.2 // indirect
	github.com/jinzhu/inflection v1.0.0 // indirect
	github.com/jinzhu/now v1.1.5 // indirect
	golang.org/x/sync v0.25.0 // indirect
	golang.org/x/text v0.45.0 // indirect
)

// This applies only inside the checkout. Users get the commit that is required above.
replace github.com/idempotency/idempotency => ../..
