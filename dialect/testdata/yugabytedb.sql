-- create
CREATE TABLE "app"."keys" (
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
  PRIMARY KEY ("key_hash" ASC)
);
CREATE INDEX "idx_keys_expires_at" ON "app"."keys" ("expires_at" ASC);

-- mend
ALTER TABLE "app"."keys" ALTER COLUMN "idempotency_key" TYPE text COLLATE "C";
ALTER TABLE "app"."keys" ADD PRIMARY KEY ("key_hash" ASC);
CREATE INDEX "idx_keys_expires_at" ON "app"."keys" ("expires_at" ASC);

-- catalog
SELECT a.attname::text,format_type(a.atttypid,a.atttypmod),c.collname::text,(a.attnotnull AND NOT a.atthasdef AND a.attidentity='')::int,EXISTS(SELECT 1 FROM pg_index i WHERE i.indrelid=r.oid AND i.indisvalid AND i.indisprimary AND a.attnum=ANY(i.indkey))::int,EXISTS(SELECT 1 FROM pg_index i WHERE i.indrelid=r.oid AND i.indisvalid AND i.indisunique AND NOT i.indisprimary AND a.attnum=ANY(i.indkey))::int,EXISTS(SELECT 1 FROM pg_index i WHERE i.indrelid=r.oid AND i.indisvalid AND i.indkey[0]=a.attnum AND i.indpred IS NULL)::int,(r.relpersistence='p')::int FROM pg_class r JOIN pg_attribute a ON a.attrelid=r.oid LEFT JOIN pg_collation c ON c.oid=a.attcollation WHERE a.attnum>0 AND NOT a.attisdropped AND r.oid=to_regclass($1::text);

-- locate
SELECT NULL::text,n.nspname::text FROM pg_class r JOIN pg_namespace n ON n.oid=r.relnamespace WHERE r.oid=to_regclass($1::text);

-- put
INSERT INTO "app"."keys" AS t ("key_hash","idempotency_key","scope","state","owner","attempt","payload_hash","outcome","result","format_version","created_at","lease_until","expires_at") SELECT v."key_hash",v."idempotency_key",v."scope",v."state",v."owner",v."attempt",v."payload_hash",$1::bigint,v."result",v."format_version",(date_part('epoch',statement_timestamp())*1000000::float8)::bigint+$2::bigint,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint+v."lease_until",(date_part('epoch',statement_timestamp())*1000000::float8)::bigint*CASE WHEN v."expires_at"<9223372036854775806 THEN 1 ELSE 0 END+v."expires_at" FROM (SELECT NULLIF(substr($3::bytea,unnest($4::int[]),32),''),unnest($5::text[]),unnest($6::text[]),unnest($7::bigint[]),NULLIF(substr($8::bytea,unnest($9::int[]),16),''),unnest($10::bigint[]),NULLIF(substr($11::bytea,unnest($12::int[]),unnest($13::int[])),''),NULLIF(substr($14::bytea,unnest($15::int[]),unnest($16::int[])),''),unnest($17::bigint[]),unnest($18::bigint[]),unnest($19::bigint[])) v("key_hash","idempotency_key","scope","state","owner","attempt","payload_hash","result","format_version","lease_until","expires_at") WHERE (SELECT set_config('lock_timeout','250',true)) IS NOT NULL ON CONFLICT ("key_hash") DO UPDATE SET "created_at"=CASE WHEN t."owner"=excluded."owner" THEN t."created_at" ELSE excluded."created_at" END,"idempotency_key"=excluded."idempotency_key","scope"=excluded."scope","state"=excluded."state","owner"=excluded."owner","attempt"=excluded."attempt","payload_hash"=excluded."payload_hash","outcome"=excluded."outcome","result"=excluded."result","format_version"=excluded."format_version","lease_until"=excluded."lease_until","expires_at"=excluded."expires_at" WHERE (t."owner"=excluded."owner" AND t."state"<excluded."state") OR (t."owner"<>excluded."owner" AND t."state"=3) OR (t."state"<>1 AND t."expires_at"<(date_part('epoch',statement_timestamp())*1000000::float8)::bigint);

-- put, one
INSERT INTO "app"."keys" AS t ("key_hash","idempotency_key","scope","state","owner","attempt","payload_hash","outcome","result","format_version","created_at","lease_until","expires_at") SELECT $1::bytea,$2::text,$3::text,$4::bigint,$5::bytea,$6::bigint,$7::bytea,$8::bigint,$9::bytea,$10::bigint,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint+$11::bigint,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint+$12::bigint,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint*$13::bigint+$14::bigint WHERE (SELECT set_config('lock_timeout','250',true)) IS NOT NULL ON CONFLICT ("key_hash") DO UPDATE SET "created_at"=CASE WHEN t."owner"=excluded."owner" THEN t."created_at" ELSE excluded."created_at" END,"idempotency_key"=excluded."idempotency_key","scope"=excluded."scope","state"=excluded."state","owner"=excluded."owner","attempt"=excluded."attempt","payload_hash"=excluded."payload_hash","outcome"=excluded."outcome","result"=excluded."result","format_version"=excluded."format_version","lease_until"=excluded."lease_until","expires_at"=excluded."expires_at" WHERE (t."owner"=excluded."owner" AND t."state"<excluded."state") OR (t."owner"<>excluded."owner" AND t."state"=3) OR (t."state"<>1 AND t."expires_at"<(date_part('epoch',statement_timestamp())*1000000::float8)::bigint);

-- add
INSERT INTO "app"."keys" AS t ("key_hash","idempotency_key","scope","state","owner","attempt","payload_hash","outcome","result","format_version","created_at","lease_until","expires_at") SELECT v."key_hash",v."idempotency_key",v."scope",v."state",v."owner",v."attempt",v."payload_hash",$1::bigint,v."result",v."format_version",(date_part('epoch',statement_timestamp())*1000000::float8)::bigint+$2::bigint,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint+v."lease_until",(date_part('epoch',statement_timestamp())*1000000::float8)::bigint*CASE WHEN v."expires_at"<9223372036854775806 THEN 1 ELSE 0 END+v."expires_at" FROM (SELECT NULLIF(substr($3::bytea,unnest($4::int[]),32),''),unnest($5::text[]),unnest($6::text[]),unnest($7::bigint[]),NULLIF(substr($8::bytea,unnest($9::int[]),16),''),unnest($10::bigint[]),NULLIF(substr($11::bytea,unnest($12::int[]),unnest($13::int[])),''),NULLIF(substr($14::bytea,unnest($15::int[]),unnest($16::int[])),''),unnest($17::bigint[]),unnest($18::bigint[]),unnest($19::bigint[])) v("key_hash","idempotency_key","scope","state","owner","attempt","payload_hash","result","format_version","lease_until","expires_at") WHERE (SELECT set_config('lock_timeout','250',true)) IS NOT NULL ON CONFLICT ("key_hash") DO NOTHING RETURNING 1;

-- add, in a transaction
INSERT INTO "app"."keys" AS t ("key_hash","idempotency_key","scope","state","owner","attempt","payload_hash","outcome","result","format_version","created_at","lease_until","expires_at") SELECT $1::bytea,$2::text,$3::text,$4::bigint,$5::bytea,$6::bigint,$7::bytea,$8::bigint,$9::bytea,$10::bigint,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint+$11::bigint,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint+$12::bigint,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint*$13::bigint+$14::bigint ON CONFLICT ("key_hash") DO UPDATE SET "created_at"=CASE WHEN t."owner"=excluded."owner" THEN t."created_at" ELSE excluded."created_at" END,"idempotency_key"=excluded."idempotency_key","scope"=excluded."scope","state"=excluded."state","owner"=excluded."owner","attempt"=excluded."attempt","payload_hash"=excluded."payload_hash","outcome"=excluded."outcome","result"=excluded."result","format_version"=excluded."format_version","lease_until"=excluded."lease_until","expires_at"=excluded."expires_at" WHERE (t."owner"=excluded."owner" AND t."state"<excluded."state") OR (t."owner"<>excluded."owner" AND t."state"=3) OR (t."state"<>1 AND t."expires_at"<(date_part('epoch',statement_timestamp())*1000000::float8)::bigint);

-- add, in the application's transaction
INSERT INTO "app"."keys" AS t ("key_hash","idempotency_key","scope","state","owner","attempt","payload_hash","outcome","result","format_version","created_at","lease_until","expires_at") SELECT $1::bytea,$2::text,$3::text,$4::bigint,$5::bytea,$6::bigint,$7::bytea,$8::bigint,$9::bytea,$10::bigint,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint+$11::bigint,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint+$12::bigint,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint*$13::bigint+$14::bigint ON CONFLICT ("key_hash") DO UPDATE SET "created_at"=CASE WHEN t."owner"=excluded."owner" THEN t."created_at" ELSE excluded."created_at" END,"idempotency_key"=excluded."idempotency_key","scope"=excluded."scope","state"=excluded."state","owner"=excluded."owner","attempt"=excluded."attempt","payload_hash"=excluded."payload_hash","outcome"=excluded."outcome","result"=excluded."result","format_version"=excluded."format_version","lease_until"=excluded."lease_until","expires_at"=excluded."expires_at" WHERE (t."owner"=excluded."owner" AND t."state"<excluded."state") OR (t."owner"<>excluded."owner" AND t."state"=3) OR (t."state"<>1 AND t."expires_at"<(date_part('epoch',statement_timestamp())*1000000::float8)::bigint);

-- get
SELECT key_hash,state,owner,attempt,payload_hash,outcome,format_version,created_at,lease_until,expires_at,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint,result FROM "app"."keys" WHERE key_hash=ANY($1::bytea[]);

-- get, after a write in a transaction
SELECT key_hash,state,owner,attempt,payload_hash,outcome,format_version,created_at,lease_until,expires_at,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint,result FROM "app"."keys" WHERE key_hash=$1::bytea;

-- swap
UPDATE "app"."keys" AS t SET "idempotency_key"=v."idempotency_key","scope"=v."scope","state"=v."state","owner"=v."owner","attempt"=v."attempt","payload_hash"=v."payload_hash","outcome"=$1::bigint,"result"=v."result","format_version"=v."format_version","lease_until"=(date_part('epoch',statement_timestamp())*1000000::float8)::bigint+v."lease_until","expires_at"=(date_part('epoch',statement_timestamp())*1000000::float8)::bigint*CASE WHEN v."expires_at"<9223372036854775806 THEN 1 ELSE 0 END+v."expires_at" FROM (SELECT NULLIF(substr($2::bytea,unnest($3::int[]),32),''),unnest($4::text[]),unnest($5::text[]),unnest($6::bigint[]),NULLIF(substr($7::bytea,unnest($8::int[]),16),''),unnest($9::bigint[]),NULLIF(substr($10::bytea,unnest($11::int[]),unnest($12::int[])),''),NULLIF(substr($13::bytea,unnest($14::int[]),unnest($15::int[])),''),unnest($16::bigint[]),unnest($17::bigint[]),unnest($18::bigint[]),NULLIF(substr($19::bytea,unnest($20::int[]),16),''),unnest($21::bigint[]),unnest($22::bigint[]) LIMIT (SELECT 1024)) v("key_hash","idempotency_key","scope","state","owner","attempt","payload_hash","result","format_version","lease_until","expires_at",if_owner,if_state,if_lapsed) WHERE t.key_hash=v.key_hash AND t.owner=v.if_owner AND t.state=v.if_state AND (t.state=1 OR t.expires_at+0>=(date_part('epoch',statement_timestamp())*1000000::float8)::bigint) AND (v.if_lapsed=0 OR t.state=1 AND t.lease_until<(date_part('epoch',statement_timestamp())*1000000::float8)::bigint) AND (SELECT set_config('lock_timeout','250',true)) IS NOT NULL;

-- swap, one
UPDATE "app"."keys" SET "idempotency_key"=$1::text,"scope"=$2::text,"state"=$3::bigint,"owner"=$4::bytea,"attempt"=$5::bigint,"payload_hash"=$6::bytea,"outcome"=$7::bigint,"result"=$8::bytea,"format_version"=$9::bigint,"lease_until"=(date_part('epoch',statement_timestamp())*1000000::float8)::bigint+$10::bigint,"expires_at"=(date_part('epoch',statement_timestamp())*1000000::float8)::bigint*$11::bigint+$12::bigint WHERE key_hash=$13::bytea AND owner=$14::bytea AND state=$15::bigint AND (state=1 OR expires_at+0>=(date_part('epoch',statement_timestamp())*1000000::float8)::bigint) AND state=1 AND lease_until<(date_part('epoch',statement_timestamp())*1000000::float8)::bigint AND (SELECT set_config('lock_timeout','250',true)) IS NOT NULL;

-- scan
SELECT key_hash,state,owner,attempt,payload_hash,outcome,format_version,created_at,lease_until,expires_at,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint,idempotency_key::text,scope::text FROM "app"."keys" WHERE 1=1 AND state=1 AND key_hash>$1::bytea ORDER BY key_hash LIMIT 10;
SELECT key_hash,state,owner,attempt,payload_hash,outcome,format_version,created_at,lease_until,expires_at,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint,idempotency_key::text,scope::text FROM "app"."keys" WHERE 1=1 AND (expires_at>$1::bigint OR key_hash>$2::bytea) AND expires_at BETWEEN $3::bigint AND $4::bigint ORDER BY expires_at,key_hash LIMIT 10;

-- scan of scopes
SELECT key_hash,state,owner,attempt,payload_hash,outcome,format_version,created_at,lease_until,expires_at,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint,idempotency_key::text,scope::text FROM "app"."keys" WHERE 1=1 AND starts_with(scope,$1::text) AND ($2::jsonb->split_part(scope,chr(31),2))='1' LIMIT 10;

-- now
SELECT (date_part('epoch',statement_timestamp())*1000000::float8)::bigint;

-- savepoint
SAVEPOINT s;
ROLLBACK TO SAVEPOINT s;

-- is the transaction open?
SAVEPOINT idem_check;

-- is the transaction open?
RELEASE SAVEPOINT idem_check;

-- purge
SELECT key_hash FROM "app"."keys" WHERE expires_at<(date_part('epoch',statement_timestamp())*1000000::float8)::bigint AND state<>1 ORDER BY expires_at LIMIT 10;
SELECT key_hash FROM "app"."keys" WHERE key_hash=ANY($1::bytea[]) AND state<>1 AND expires_at+0<(date_part('epoch',statement_timestamp())*1000000::float8)::bigint FOR UPDATE SKIP LOCKED;
DELETE FROM "app"."keys" WHERE key_hash=ANY($1::bytea[]) AND state<>1 AND expires_at+0<(date_part('epoch',statement_timestamp())*1000000::float8)::bigint;

