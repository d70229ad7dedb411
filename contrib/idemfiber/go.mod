module github.com/idempotency/idempotency/contrib/idemfiber

go 1.27.0

require (
	github.com/gofiber/fiber/v3 v3.7.0
	github.com/idempotency/idempotency v0.0.0-20270109184400-24bdf2981d60
	github.com/valyala/fasthttp v1.81.0
	gorm.io/gorm v1.31.2
)

require (
	github.com/cenkalti/backoff/v7 v7.1.5 // indirect
	github.com/dunglas/httpsfv v1.1.2 // indirect
	github.com/gofiber/schema v1.9.3 // indirect
	github.com/gofiber/utils/v2 v2.6.4 // indirect
	github.com/google/uuid v1.6.0 // indirect
	github.com/jinzhu/inflection v1.0.0 // indirect
	github.com/jinzhu/now v1.1.5 // indirect
	github.com/klauspost/compress v1.20.5 // indirect
	github.com/mattn/go-colorable v0.1.16 // indirect
	github.com/mattn/go-isatty v0.0.24 // indirect
	github.com/molecule-man/go-brrr v1.3.1 // indirect
	github.com/philhofer/fwd v1.2.1 // indirect
	github.com/tinylib/msgp v1.6.5 // indirect
	github.com/valyala/bytebufferpool v1.0.0 // indirect
	golang.org/x/crypto v0.59.0 // indirect
	golang.org/x/net v0.63.0 // indirect
	golang.org/x/sync v0.25.0 // indirect
	golang.org/x/sys v0.51.0 // indirect
	golang.org/x/text v0.45.0 // indirect
)

// This applies only inside the checkout. Users get the commit that is required above.
replace github.com/idempotency/idempotency => ../..
