CREATE TABLE "idempotency_keys" (
  "key_hash" bytea NOT NULL,
  "idempotency_key" text COLLATE "C" NOT NULL,
  "scope" text COLLATE "C" NOT NULL,
  "state" smallint NOT NULL,
  "owner" bytea NOT NULL,
  "attempt" bigint NOT NULL,
  "payload_hash" bytea NULL,
  "outcome" smallint NOT NULL,
  "result" bytea NULL,
  "format_version" smallint NOT NULL,
  "created_at" bigint NOT NULL,
  "lease_until" bigint NOT NULL,
  "expires_at" bigint NOT NULL,
  PRIMARY KEY ("key_hash")
);
CREATE INDEX "idx_idempotency_keys_expires_at" ON "idempotency_keys" ("expires_at");
