CREATE TABLE `idempotency_keys` (
  `key_hash` binary(32) NOT NULL,
  `idempotency_key` varchar(500) CHARACTER SET utf8mb4 COLLATE utf8mb4_bin NOT NULL,
  `scope` varchar(510) CHARACTER SET utf8mb4 COLLATE utf8mb4_bin NOT NULL,
  `state` smallint NOT NULL,
  `owner` binary(16) NOT NULL,
  `attempt` bigint NOT NULL,
  `payload_hash` varbinary(32) NULL,
  `outcome` smallint NOT NULL,
  `result` longblob NULL,
  `format_version` smallint NOT NULL,
  `created_at` bigint NOT NULL,
  `lease_until` bigint NOT NULL,
  `expires_at` bigint NOT NULL,
  PRIMARY KEY (`key_hash`),
  INDEX `idx_idempotency_keys_expires_at` (`expires_at`)
) ENGINE=InnoDB;
