CREATE TABLE `idempotency_keys` (
  `key_hash` blob NOT NULL,
  `idempotency_key` text COLLATE BINARY NOT NULL,
  `scope` text COLLATE BINARY NOT NULL,
  `state` smallint NOT NULL,
  `owner` blob NOT NULL,
  `attempt` bigint NOT NULL,
  `payload_hash` blob NULL,
  `outcome` smallint NOT NULL,
  `result` blob NULL,
  `format_version` smallint NOT NULL,
  `created_at` bigint NOT NULL,
  `lease_until` bigint NOT NULL,
  `expires_at` bigint NOT NULL,
  PRIMARY KEY (`key_hash`)
);
CREATE INDEX `idx_idempotency_keys_expires_at` ON `idempotency_keys` (`expires_at`);
