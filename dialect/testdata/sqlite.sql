-- create
CREATE TABLE `app`.`keys` (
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
CREATE INDEX `app`.`idx_keys_expires_at` ON `keys` (`expires_at`);

-- mend
ALTER TABLE `app`.`keys` ADD COLUMN `idempotency_key_next` text COLLATE BINARY NOT NULL DEFAULT '';
UPDATE `app`.`keys` SET `idempotency_key_next`=`idempotency_key`;
ALTER TABLE `app`.`keys` DROP COLUMN `idempotency_key`;
ALTER TABLE `app`.`keys` RENAME COLUMN `idempotency_key_next` TO `idempotency_key`;
CREATE UNIQUE INDEX `app`.`pk_keys` ON `keys` (`key_hash`);
CREATE INDEX `app`.`idx_keys_expires_at` ON `keys` (`expires_at`);

-- catalog
WITH t AS MATERIALIZED (SELECT name,? AS db,replace(replace(replace(replace(replace(replace(replace(replace(replace(upper(sql),char(34),' '),'`',' '),'[',' '),']',' '),'(',' '),',',' , '),char(9),' '),char(10),' '),char(13),' ')||',' AS ddl FROM `app`.sqlite_master WHERE type='table' AND name=? COLLATE NOCASE),c AS (SELECT i.*,substr(ddl,instr(ddl,' '||upper(i.name)||' ')) AS tail FROM t,pragma_table_info(t.name,t.db) i),d AS (SELECT *,substr(tail,1,instr(tail,',')) AS def FROM c),x AS MATERIALIZED (SELECT i.name,i.seqno,l.`unique`,l.origin='pk' OR (l.`unique` AND NOT l.partial AND i.name='key_hash' AND (SELECT count(*) FROM pragma_index_info(l.name,t.db))=1) AS pk FROM t,pragma_index_list(t.name,t.db) l,pragma_index_info(l.name,t.db) i) SELECT name,type,CASE WHEN def LIKE '%COLLATE%NOCASE%' THEN 'NOCASE' WHEN def LIKE '%COLLATE%RTRIM%' THEN 'RTRIM' ELSE 'BINARY' END,`notnull` AND dflt_value IS NULL,pk>0 OR name IN (SELECT name FROM x WHERE pk),EXISTS(SELECT 1 FROM x WHERE x.name=d.name AND `unique` AND NOT x.pk),EXISTS(SELECT 1 FROM x WHERE x.name=d.name AND seqno=0),1 FROM d;

-- locate
SELECT NULL,'main';

-- put
WITH v(`key_hash`,`idempotency_key`,`scope`,`state`,`owner`,`attempt`,`payload_hash`,`result`,`format_version`,`lease_until`,`expires_at`) AS (VALUES (?,?,?,?,?,?,?,?,?,?,?),(?,?,?,?,?,?,?,?,?,?,?)) INSERT INTO `app`.`keys` AS t (`key_hash`,`idempotency_key`,`scope`,`state`,`owner`,`attempt`,`payload_hash`,`outcome`,`result`,`format_version`,`created_at`,`lease_until`,`expires_at`) SELECT v.`key_hash`,v.`idempotency_key`,v.`scope`,v.`state`,v.`owner`,v.`attempt`,v.`payload_hash`,?,v.`result`,v.`format_version`,CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000+?,CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000+v.`lease_until`,CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000*CASE WHEN v.`expires_at`<9223372036854775806 THEN 1 ELSE 0 END+v.`expires_at` FROM v WHERE true ON CONFLICT (`key_hash`) DO UPDATE SET `created_at`=CASE WHEN t.`owner`=excluded.`owner` THEN t.`created_at` ELSE excluded.`created_at` END,`idempotency_key`=excluded.`idempotency_key`,`scope`=excluded.`scope`,`state`=excluded.`state`,`owner`=excluded.`owner`,`attempt`=excluded.`attempt`,`payload_hash`=excluded.`payload_hash`,`outcome`=excluded.`outcome`,`result`=excluded.`result`,`format_version`=excluded.`format_version`,`lease_until`=excluded.`lease_until`,`expires_at`=excluded.`expires_at` WHERE (t.`owner`=excluded.`owner` AND t.`state`<excluded.`state`) OR (t.`owner`<>excluded.`owner` AND t.`state`=3) OR (t.`state`<>1 AND t.`expires_at`<CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000);

-- put, one
INSERT INTO `app`.`keys` AS t (`key_hash`,`idempotency_key`,`scope`,`state`,`owner`,`attempt`,`payload_hash`,`outcome`,`result`,`format_version`,`created_at`,`lease_until`,`expires_at`) SELECT ?,?,?,?,?,?,?,?,?,?,CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000+?,CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000+?,CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000*?+? WHERE true ON CONFLICT (`key_hash`) DO UPDATE SET `created_at`=CASE WHEN t.`owner`=excluded.`owner` THEN t.`created_at` ELSE excluded.`created_at` END,`idempotency_key`=excluded.`idempotency_key`,`scope`=excluded.`scope`,`state`=excluded.`state`,`owner`=excluded.`owner`,`attempt`=excluded.`attempt`,`payload_hash`=excluded.`payload_hash`,`outcome`=excluded.`outcome`,`result`=excluded.`result`,`format_version`=excluded.`format_version`,`lease_until`=excluded.`lease_until`,`expires_at`=excluded.`expires_at` WHERE (t.`owner`=excluded.`owner` AND t.`state`<excluded.`state`) OR (t.`owner`<>excluded.`owner` AND t.`state`=3) OR (t.`state`<>1 AND t.`expires_at`<CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000);

-- add
WITH v(`key_hash`,`idempotency_key`,`scope`,`state`,`owner`,`attempt`,`payload_hash`,`result`,`format_version`,`lease_until`,`expires_at`) AS (VALUES (?,?,?,?,?,?,?,?,?,?,?),(?,?,?,?,?,?,?,?,?,?,?)) INSERT INTO `app`.`keys` AS t (`key_hash`,`idempotency_key`,`scope`,`state`,`owner`,`attempt`,`payload_hash`,`outcome`,`result`,`format_version`,`created_at`,`lease_until`,`expires_at`) SELECT v.`key_hash`,v.`idempotency_key`,v.`scope`,v.`state`,v.`owner`,v.`attempt`,v.`payload_hash`,?,v.`result`,v.`format_version`,CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000+?,CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000+v.`lease_until`,CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000*CASE WHEN v.`expires_at`<9223372036854775806 THEN 1 ELSE 0 END+v.`expires_at` FROM v WHERE true ON CONFLICT (`key_hash`) DO UPDATE SET `created_at`=CASE WHEN t.`owner`=excluded.`owner` THEN t.`created_at` ELSE excluded.`created_at` END,`idempotency_key`=excluded.`idempotency_key`,`scope`=excluded.`scope`,`state`=excluded.`state`,`owner`=excluded.`owner`,`attempt`=excluded.`attempt`,`payload_hash`=excluded.`payload_hash`,`outcome`=excluded.`outcome`,`result`=excluded.`result`,`format_version`=excluded.`format_version`,`lease_until`=excluded.`lease_until`,`expires_at`=excluded.`expires_at` WHERE (t.`owner`=excluded.`owner` AND t.`state`<excluded.`state`) OR (t.`owner`<>excluded.`owner` AND t.`state`=3) OR (t.`state`<>1 AND t.`expires_at`<CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000);

-- add, in a transaction
INSERT INTO `app`.`keys` AS t (`key_hash`,`idempotency_key`,`scope`,`state`,`owner`,`attempt`,`payload_hash`,`outcome`,`result`,`format_version`,`created_at`,`lease_until`,`expires_at`) SELECT ?,?,?,?,?,?,?,?,?,?,CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000+?,CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000+?,CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000*?+? WHERE true ON CONFLICT (`key_hash`) DO UPDATE SET `created_at`=CASE WHEN t.`owner`=excluded.`owner` THEN t.`created_at` ELSE excluded.`created_at` END,`idempotency_key`=excluded.`idempotency_key`,`scope`=excluded.`scope`,`state`=excluded.`state`,`owner`=excluded.`owner`,`attempt`=excluded.`attempt`,`payload_hash`=excluded.`payload_hash`,`outcome`=excluded.`outcome`,`result`=excluded.`result`,`format_version`=excluded.`format_version`,`lease_until`=excluded.`lease_until`,`expires_at`=excluded.`expires_at` WHERE (t.`owner`=excluded.`owner` AND t.`state`<excluded.`state`) OR (t.`owner`<>excluded.`owner` AND t.`state`=3) OR (t.`state`<>1 AND t.`expires_at`<CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000);

-- add, in the application's transaction
INSERT INTO `app`.`keys` AS t (`key_hash`,`idempotency_key`,`scope`,`state`,`owner`,`attempt`,`payload_hash`,`outcome`,`result`,`format_version`,`created_at`,`lease_until`,`expires_at`) SELECT ?,?,?,?,?,?,?,?,?,?,CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000+?,CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000+?,CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000*?+? WHERE true ON CONFLICT (`key_hash`) DO UPDATE SET `created_at`=CASE WHEN t.`owner`=excluded.`owner` THEN t.`created_at` ELSE excluded.`created_at` END,`idempotency_key`=excluded.`idempotency_key`,`scope`=excluded.`scope`,`state`=excluded.`state`,`owner`=excluded.`owner`,`attempt`=excluded.`attempt`,`payload_hash`=excluded.`payload_hash`,`outcome`=excluded.`outcome`,`result`=excluded.`result`,`format_version`=excluded.`format_version`,`lease_until`=excluded.`lease_until`,`expires_at`=excluded.`expires_at` WHERE (t.`owner`=excluded.`owner` AND t.`state`<excluded.`state`) OR (t.`owner`<>excluded.`owner` AND t.`state`=3) OR (t.`state`<>1 AND t.`expires_at`<CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000);

-- get
SELECT key_hash,state,owner,attempt,payload_hash,outcome,format_version,created_at,lease_until,expires_at,CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000,result FROM `app`.`keys` WHERE key_hash IN (?,?);

-- get, after a write in a transaction
SELECT key_hash,state,owner,attempt,payload_hash,outcome,format_version,created_at,lease_until,expires_at,CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000,result FROM `app`.`keys` WHERE key_hash=?;

-- swap
WITH v(`key_hash`,`idempotency_key`,`scope`,`state`,`owner`,`attempt`,`payload_hash`,`result`,`format_version`,`lease_until`,`expires_at`,if_owner,if_state,if_lapsed) AS (VALUES (?,?,?,?,?,?,?,?,?,?,?,?,?,?),(?,?,?,?,?,?,?,?,?,?,?,?,?,?)) UPDATE `app`.`keys` AS t SET `idempotency_key`=v.`idempotency_key`,`scope`=v.`scope`,`state`=v.`state`,`owner`=v.`owner`,`attempt`=v.`attempt`,`payload_hash`=v.`payload_hash`,`outcome`=?,`result`=v.`result`,`format_version`=v.`format_version`,`lease_until`=CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000+v.`lease_until`,`expires_at`=CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000*CASE WHEN v.`expires_at`<9223372036854775806 THEN 1 ELSE 0 END+v.`expires_at` FROM v WHERE t.key_hash IN (SELECT key_hash FROM v) AND t.key_hash=v.key_hash AND t.owner=v.if_owner AND t.state=v.if_state AND (t.state=1 OR t.expires_at+0>=CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000) AND (v.if_lapsed=0 OR t.state=1 AND t.lease_until<CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000);

-- swap, one
UPDATE `app`.`keys` SET `idempotency_key`=?,`scope`=?,`state`=?,`owner`=?,`attempt`=?,`payload_hash`=?,`outcome`=?,`result`=?,`format_version`=?,`lease_until`=CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000+?,`expires_at`=CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000*?+? WHERE key_hash=? AND owner=? AND state=? AND (state=1 OR expires_at+0>=CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000) AND state=1 AND lease_until<CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000;

-- scan
SELECT key_hash,state,owner,attempt,payload_hash,outcome,format_version,created_at,lease_until,expires_at,CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000,CAST(idempotency_key AS TEXT),CAST(scope AS TEXT) FROM `app`.`keys` WHERE 1=1 AND state=1 AND key_hash>? ORDER BY key_hash LIMIT 10;
SELECT key_hash,state,owner,attempt,payload_hash,outcome,format_version,created_at,lease_until,expires_at,CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000,CAST(idempotency_key AS TEXT),CAST(scope AS TEXT) FROM `app`.`keys` WHERE 1=1 AND (expires_at>? OR key_hash>?) AND expires_at BETWEEN ? AND ? ORDER BY expires_at,key_hash LIMIT 10;

-- scan of scopes
SELECT key_hash,state,owner,attempt,payload_hash,outcome,format_version,created_at,lease_until,expires_at,CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000,CAST(idempotency_key AS TEXT),CAST(scope AS TEXT) FROM `app`.`keys` WHERE 1=1 AND substr(scope,1,2)=? AND substr(substr(scope,3),1,instr(substr(scope,3)||char(31),char(31))-1) IN (SELECT key FROM json_each(?)) LIMIT 10;

-- now
SELECT CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000;

-- savepoint
SAVEPOINT s;
ROLLBACK TO SAVEPOINT s;

-- is the transaction open?
BEGIN;

-- purge
SELECT key_hash FROM `app`.`keys` WHERE expires_at<CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000 AND state<>1 ORDER BY expires_at LIMIT 10;
DELETE FROM `app`.`keys` WHERE key_hash IN (?,?) AND state<>1 AND expires_at+0<CAST(round((julianday('now')-2440587.5)*86400000) AS INTEGER)*1000;

