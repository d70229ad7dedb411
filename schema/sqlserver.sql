CREATE TABLE [idempotency_keys] (
  [key_hash] binary(32) NOT NULL,
  [idempotency_key] nvarchar(1000) COLLATE Latin1_General_100_BIN2 NOT NULL,
  [scope] nvarchar(765) COLLATE Latin1_General_100_BIN2 NOT NULL,
  [state] smallint NOT NULL,
  [owner] binary(16) NOT NULL,
  [attempt] bigint NOT NULL,
  [payload_hash] varbinary(32) NULL,
  [outcome] smallint NOT NULL,
  [result] varbinary(max) NULL,
  [format_version] smallint NOT NULL,
  [created_at] bigint NOT NULL,
  [lease_until] bigint NOT NULL,
  [expires_at] bigint NOT NULL,
  PRIMARY KEY ([key_hash])
);
CREATE INDEX [idx_idempotency_keys_expires_at] ON [idempotency_keys] ([expires_at]);
