-- create
CREATE TABLE `app`.`keys` (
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
  INDEX `idx_keys_expires_at` (`expires_at`)
) ENGINE=InnoDB;

-- mend
ALTER TABLE `app`.`keys` MODIFY `idempotency_key` varchar(500) CHARACTER SET utf8mb4 COLLATE utf8mb4_bin NOT NULL;
ALTER TABLE `app`.`keys` ADD PRIMARY KEY (`key_hash`);
CREATE INDEX `idx_keys_expires_at` ON `app`.`keys` (`expires_at`);

-- catalog
SELECT c.column_name,CASE WHEN c.data_type LIKE '%int' AND c.column_type NOT LIKE '%unsigned%' THEN c.data_type ELSE c.column_type END,c.collation_name,c.is_nullable='NO' AND c.column_default IS NULL AND LENGTH(c.extra)=0,EXISTS(SELECT 1 FROM information_schema.statistics s WHERE s.table_name=_utf8mb4 X'6b657973' AND s.table_schema=_utf8mb4 X'617070' AND s.column_name=c.column_name AND s.index_name='PRIMARY'),EXISTS(SELECT 1 FROM information_schema.statistics s WHERE s.table_name=_utf8mb4 X'6b657973' AND s.table_schema=_utf8mb4 X'617070' AND s.column_name=c.column_name AND s.index_name<>'PRIMARY' AND s.non_unique=0),EXISTS(SELECT 1 FROM information_schema.statistics s WHERE s.table_name=_utf8mb4 X'6b657973' AND s.table_schema=_utf8mb4 X'617070' AND s.column_name=c.column_name AND s.seq_in_index=1),EXISTS(SELECT 1 FROM information_schema.tables t JOIN information_schema.engines e ON e.engine=t.engine WHERE t.table_name=_utf8mb4 X'6b657973' AND t.table_schema=_utf8mb4 X'617070' AND e.transactions='YES') FROM information_schema.columns c WHERE c.table_name=_utf8mb4 X'6b657973' AND c.table_schema=_utf8mb4 X'617070';

-- locate
SELECT NULL,DATABASE();

-- put
INSERT INTO `app`.`keys` (`key_hash`,`idempotency_key`,`scope`,`state`,`owner`,`attempt`,`payload_hash`,`outcome`,`result`,`format_version`,`created_at`,`lease_until`,`expires_at`) VALUES (X'0100000000000000000000000000000000000000000000000000000000000000',_utf8mb4 X'6b27',_utf8mb4 X'',2,X'02000000000000000000000000000000',1,NULL,0,NULL,1,TIMESTAMPDIFF(MICROSECOND,DATE'1970-01-01',UTC_TIMESTAMP(6))+0*LAST_INSERT_ID(random),created_at+0,9223372036854775807),(X'0300000000000000000000000000000000000000000000000000000000000000',_utf8mb4 X'c3a9',_utf8mb4 X'73',1,X'00000000000000000000000000000000',0,X'04',0,X'05',0,TIMESTAMPDIFF(MICROSECOND,DATE'1970-01-01',UTC_TIMESTAMP(6))+0*LAST_INSERT_ID(LAST_INSERT_ID()+1),created_at+30,created_at+90) ON DUPLICATE KEY UPDATE expires_at=IF((`owner`=VALUES(`owner`) AND `state`<VALUES(`state`)) OR (`owner`<>VALUES(`owner`) AND `state`=3) OR (`state`<>1 AND `expires_at`<TIMESTAMPDIFF(MICROSECOND,DATE'1970-01-01',UTC_TIMESTAMP(6))),-1,expires_at+LAST_INSERT_ID(0)),`created_at`=IF(expires_at=-1,CASE WHEN `owner`=VALUES(`owner`) THEN `created_at` ELSE VALUES(`created_at`) END,`created_at`),`idempotency_key`=IF(expires_at=-1,VALUES(`idempotency_key`),`idempotency_key`),`scope`=IF(expires_at=-1,VALUES(`scope`),`scope`),`state`=IF(expires_at=-1,VALUES(`state`),`state`),`owner`=IF(expires_at=-1,VALUES(`owner`),`owner`),`attempt`=IF(expires_at=-1,VALUES(`attempt`),`attempt`),`payload_hash`=IF(expires_at=-1,VALUES(`payload_hash`),`payload_hash`),`outcome`=IF(expires_at=-1,VALUES(`outcome`),`outcome`),`result`=IF(expires_at=-1,VALUES(`result`),`result`),`format_version`=IF(expires_at=-1,VALUES(`format_version`),`format_version`),`lease_until`=IF(expires_at=-1,VALUES(`lease_until`),`lease_until`),`expires_at`=IF(expires_at=-1,VALUES(`expires_at`),`expires_at`);

-- put, one
INSERT INTO `app`.`keys` (`key_hash`,`idempotency_key`,`scope`,`state`,`owner`,`attempt`,`payload_hash`,`outcome`,`result`,`format_version`,`created_at`,`lease_until`,`expires_at`) VALUES (X'0100000000000000000000000000000000000000000000000000000000000000',_utf8mb4 X'6b27',_utf8mb4 X'',2,X'02000000000000000000000000000000',1,NULL,0,NULL,1,TIMESTAMPDIFF(MICROSECOND,DATE'1970-01-01',UTC_TIMESTAMP(6))+0*LAST_INSERT_ID(random),created_at+0,9223372036854775807) ON DUPLICATE KEY UPDATE expires_at=IF((`owner`=VALUES(`owner`) AND `state`<VALUES(`state`)) OR (`owner`<>VALUES(`owner`) AND `state`=3) OR (`state`<>1 AND `expires_at`<TIMESTAMPDIFF(MICROSECOND,DATE'1970-01-01',UTC_TIMESTAMP(6))),-1,expires_at+LAST_INSERT_ID(0)),`created_at`=IF(expires_at=-1,CASE WHEN `owner`=VALUES(`owner`) THEN `created_at` ELSE VALUES(`created_at`) END,`created_at`),`idempotency_key`=IF(expires_at=-1,VALUES(`idempotency_key`),`idempotency_key`),`scope`=IF(expires_at=-1,VALUES(`scope`),`scope`),`state`=IF(expires_at=-1,VALUES(`state`),`state`),`owner`=IF(expires_at=-1,VALUES(`owner`),`owner`),`attempt`=IF(expires_at=-1,VALUES(`attempt`),`attempt`),`payload_hash`=IF(expires_at=-1,VALUES(`payload_hash`),`payload_hash`),`outcome`=IF(expires_at=-1,VALUES(`outcome`),`outcome`),`result`=IF(expires_at=-1,VALUES(`result`),`result`),`format_version`=IF(expires_at=-1,VALUES(`format_version`),`format_version`),`lease_until`=IF(expires_at=-1,VALUES(`lease_until`),`lease_until`),`expires_at`=IF(expires_at=-1,VALUES(`expires_at`),`expires_at`);

-- add
INSERT INTO `app`.`keys` (`key_hash`,`idempotency_key`,`scope`,`state`,`owner`,`attempt`,`payload_hash`,`outcome`,`result`,`format_version`,`created_at`,`lease_until`,`expires_at`) VALUES (X'0100000000000000000000000000000000000000000000000000000000000000',_utf8mb4 X'6b27',_utf8mb4 X'',2,X'02000000000000000000000000000000',1,NULL,0,NULL,1,TIMESTAMPDIFF(MICROSECOND,DATE'1970-01-01',UTC_TIMESTAMP(6))+0*LAST_INSERT_ID(random),created_at+0,9223372036854775807),(X'0300000000000000000000000000000000000000000000000000000000000000',_utf8mb4 X'c3a9',_utf8mb4 X'73',1,X'00000000000000000000000000000000',0,X'04',0,X'05',0,TIMESTAMPDIFF(MICROSECOND,DATE'1970-01-01',UTC_TIMESTAMP(6))+0*LAST_INSERT_ID(LAST_INSERT_ID()+1),created_at+30,created_at+90) ON DUPLICATE KEY UPDATE `state`=`state`+LAST_INSERT_ID(0);

-- add, in a transaction
INSERT INTO `app`.`keys` (`key_hash`,`idempotency_key`,`scope`,`state`,`owner`,`attempt`,`payload_hash`,`outcome`,`result`,`format_version`,`created_at`,`lease_until`,`expires_at`) VALUES (UNHEX(?),COALESCE(UNHEX(?),X''),COALESCE(UNHEX(?),X''),?,UNHEX(?),?,UNHEX(?),?,UNHEX(?),?,TIMESTAMPDIFF(MICROSECOND,DATE'1970-01-01',UTC_TIMESTAMP(6))+0*LAST_INSERT_ID(?),created_at+?,IFNULL(created_at+CAST(? AS SIGNED),9223372036854775807)) ON DUPLICATE KEY UPDATE `state`=`state`+LAST_INSERT_ID(0);

-- add, in the application's transaction
INSERT INTO `app`.`keys` (`key_hash`,`idempotency_key`,`scope`,`state`,`owner`,`attempt`,`payload_hash`,`outcome`,`result`,`format_version`,`created_at`,`lease_until`,`expires_at`) VALUES (X'0300000000000000000000000000000000000000000000000000000000000000',_utf8mb4 X'c3a9',_utf8mb4 X'73',1,X'00000000000000000000000000000000',0,X'04',0,X'05',0,TIMESTAMPDIFF(MICROSECOND,DATE'1970-01-01',UTC_TIMESTAMP(6)),created_at+30,created_at+90) ON DUPLICATE KEY UPDATE expires_at=IF((`owner`=VALUES(`owner`) AND `state`<VALUES(`state`)) OR (`owner`<>VALUES(`owner`) AND `state`=3) OR (`state`<>1 AND `expires_at`<TIMESTAMPDIFF(MICROSECOND,DATE'1970-01-01',UTC_TIMESTAMP(6))),-1,expires_at),`created_at`=IF(expires_at=-1,CASE WHEN `owner`=VALUES(`owner`) THEN `created_at` ELSE VALUES(`created_at`) END,`created_at`),`idempotency_key`=IF(expires_at=-1,VALUES(`idempotency_key`),`idempotency_key`),`scope`=IF(expires_at=-1,VALUES(`scope`),`scope`),`state`=IF(expires_at=-1,VALUES(`state`),`state`),`owner`=IF(expires_at=-1,VALUES(`owner`),`owner`),`attempt`=IF(expires_at=-1,VALUES(`attempt`),`attempt`),`payload_hash`=IF(expires_at=-1,VALUES(`payload_hash`),`payload_hash`),`outcome`=IF(expires_at=-1,VALUES(`outcome`),`outcome`),`result`=IF(expires_at=-1,VALUES(`result`),`result`),`format_version`=IF(expires_at=-1,VALUES(`format_version`),`format_version`),`lease_until`=IF(expires_at=-1,VALUES(`lease_until`),`lease_until`),`expires_at`=IF(expires_at=-1,VALUES(`expires_at`),`expires_at`);

-- get
SELECT key_hash,state,owner,attempt,payload_hash,outcome,format_version,created_at,lease_until,expires_at,TIMESTAMPDIFF(MICROSECOND,DATE'1970-01-01',UTC_TIMESTAMP(6)),result FROM `app`.`keys` FORCE INDEX (PRIMARY) WHERE key_hash IN (X'0100000000000000000000000000000000000000000000000000000000000000',X'0300000000000000000000000000000000000000000000000000000000000000');

-- get, after a write in a transaction
SELECT key_hash,state,owner,attempt,payload_hash,outcome,format_version,created_at,lease_until,expires_at,TIMESTAMPDIFF(MICROSECOND,DATE'1970-01-01',UTC_TIMESTAMP(6)),result FROM `app`.`keys` FORCE INDEX (PRIMARY) WHERE key_hash=UNHEX(?) FOR UPDATE;

-- swap
UPDATE (SELECT X'0300000000000000000000000000000000000000000000000000000000000000' AS `key_hash`,_utf8mb4 X'c3a9' AS `idempotency_key`,_utf8mb4 X'73' AS `scope`,1 AS `state`,X'00000000000000000000000000000000' AS `owner`,0 AS `attempt`,X'04' AS `payload_hash`,X'05' AS `result`,0 AS `format_version`,30 AS `lease_until`,90 AS `expires_at`,X'02000000000000000000000000000000' AS if_owner,1 AS if_state,1 AS if_lapsed UNION ALL SELECT X'0100000000000000000000000000000000000000000000000000000000000000',_utf8mb4 X'6b27',_utf8mb4 X'',2,X'02000000000000000000000000000000',1,NULL,NULL,1,0,9223372036854775807,X'00000000000000000000000000000000',2,0) v STRAIGHT_JOIN `app`.`keys` t FORCE INDEX (PRIMARY) ON t.key_hash=v.key_hash AND t.owner=v.if_owner AND t.state=v.if_state AND (t.state=1 OR t.expires_at+0>=TIMESTAMPDIFF(MICROSECOND,DATE'1970-01-01',UTC_TIMESTAMP(6))) AND (v.if_lapsed=0 OR t.state=1 AND t.lease_until<TIMESTAMPDIFF(MICROSECOND,DATE'1970-01-01',UTC_TIMESTAMP(6))) SET t.`idempotency_key`=v.`idempotency_key`,t.`scope`=v.`scope`,t.`state`=v.`state`,t.`owner`=v.`owner`,t.`attempt`=v.`attempt`,t.`payload_hash`=v.`payload_hash`,t.`outcome`=0,t.`result`=v.`result`,t.`format_version`=v.`format_version`,t.`lease_until`=TIMESTAMPDIFF(MICROSECOND,DATE'1970-01-01',UTC_TIMESTAMP(6))+v.`lease_until`,t.`expires_at`=TIMESTAMPDIFF(MICROSECOND,DATE'1970-01-01',UTC_TIMESTAMP(6))*CASE WHEN v.`expires_at`<9223372036854775806 THEN 1 ELSE 0 END+v.`expires_at`;

-- swap, one
UPDATE `app`.`keys` SET `idempotency_key`=_utf8mb4 X'c3a9',`scope`=_utf8mb4 X'73',`state`=1,`owner`=X'00000000000000000000000000000000',`attempt`=0,`payload_hash`=X'04',`outcome`=0,`result`=X'05',`format_version`=0,`lease_until`=TIMESTAMPDIFF(MICROSECOND,DATE'1970-01-01',UTC_TIMESTAMP(6))+30,`expires_at`=TIMESTAMPDIFF(MICROSECOND,DATE'1970-01-01',UTC_TIMESTAMP(6))*1+90 WHERE key_hash=X'0300000000000000000000000000000000000000000000000000000000000000' AND owner=X'02000000000000000000000000000000' AND state=1 AND (state=1 OR expires_at+0>=TIMESTAMPDIFF(MICROSECOND,DATE'1970-01-01',UTC_TIMESTAMP(6))) AND state=1 AND lease_until<TIMESTAMPDIFF(MICROSECOND,DATE'1970-01-01',UTC_TIMESTAMP(6));

-- scan
SELECT key_hash,state,owner,attempt,payload_hash,outcome,format_version,created_at,lease_until,expires_at,TIMESTAMPDIFF(MICROSECOND,DATE'1970-01-01',UTC_TIMESTAMP(6)),CAST(CONVERT(idempotency_key USING utf8mb4) AS BINARY),CAST(CONVERT(scope USING utf8mb4) AS BINARY) FROM `app`.`keys` WHERE 1=1 AND state=1 AND key_hash>X'0100000000000000000000000000000000000000000000000000000000000000' ORDER BY key_hash LIMIT 10;
SELECT key_hash,state,owner,attempt,payload_hash,outcome,format_version,created_at,lease_until,expires_at,TIMESTAMPDIFF(MICROSECOND,DATE'1970-01-01',UTC_TIMESTAMP(6)),CAST(CONVERT(idempotency_key USING utf8mb4) AS BINARY),CAST(CONVERT(scope USING utf8mb4) AS BINARY) FROM `app`.`keys` WHERE 1=1 AND (expires_at>90 OR key_hash>X'0300000000000000000000000000000000000000000000000000000000000000') AND expires_at BETWEEN 90 AND 9 ORDER BY expires_at,key_hash LIMIT 10;

-- scan of scopes
SELECT key_hash,state,owner,attempt,payload_hash,outcome,format_version,created_at,lease_until,expires_at,TIMESTAMPDIFF(MICROSECOND,DATE'1970-01-01',UTC_TIMESTAMP(6)),CAST(CONVERT(idempotency_key USING utf8mb4) AS BINARY),CAST(CONVERT(scope USING utf8mb4) AS BINARY) FROM `app`.`keys` WHERE 1=1 AND SUBSTRING_INDEX(scope,_utf8mb4 X'1f',2) IN (_utf8mb4 X'c3a91f61',_utf8mb4 X'c3a91f62') LIMIT 10;

-- now
SELECT TIMESTAMPDIFF(MICROSECOND,DATE'1970-01-01',UTC_TIMESTAMP(6));

-- savepoint
SAVEPOINT s;
ROLLBACK TO SAVEPOINT s;

-- is the transaction open?
SAVEPOINT idem_check;

-- is the transaction open?
RELEASE SAVEPOINT idem_check;

-- purge
SELECT key_hash FROM `app`.`keys` WHERE expires_at<TIMESTAMPDIFF(MICROSECOND,DATE'1970-01-01',UTC_TIMESTAMP(6)) AND state<>1 ORDER BY expires_at LIMIT 10;
SELECT key_hash FROM `app`.`keys` FORCE INDEX (PRIMARY) WHERE key_hash IN (X'0100000000000000000000000000000000000000000000000000000000000000',X'0300000000000000000000000000000000000000000000000000000000000000') AND state<>1 AND expires_at+0<TIMESTAMPDIFF(MICROSECOND,DATE'1970-01-01',UTC_TIMESTAMP(6)) FOR UPDATE SKIP LOCKED;
DELETE `app`.`keys` FROM `app`.`keys` FORCE INDEX (PRIMARY) WHERE key_hash IN (X'0100000000000000000000000000000000000000000000000000000000000000',X'0300000000000000000000000000000000000000000000000000000000000000') AND state<>1 AND expires_at+0<TIMESTAMPDIFF(MICROSECOND,DATE'1970-01-01',UTC_TIMESTAMP(6));

