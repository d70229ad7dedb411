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
  PRIMARY KEY ("key_hash")
);
CREATE INDEX "idx_keys_expires_at" ON "app"."keys" ("expires_at");

-- mend
ALTER TABLE "app"."keys" ALTER COLUMN "idempotency_key" TYPE text COLLATE "C";
ALTER TABLE "app"."keys" ADD PRIMARY KEY ("key_hash");
CREATE INDEX "idx_keys_expires_at" ON "app"."keys" ("expires_at");

-- catalog
SELECT a.attname::text,format_type(a.atttypid,a.atttypmod),c.collname::text,(a.attnotnull AND NOT a.atthasdef AND a.attidentity='')::int,EXISTS(SELECT 1 FROM pg_index i WHERE i.indrelid=r.oid AND i.indisvalid AND i.indisprimary AND a.attnum=ANY(i.indkey))::int,EXISTS(SELECT 1 FROM pg_index i WHERE i.indrelid=r.oid AND i.indisvalid AND i.indisunique AND NOT i.indisprimary AND a.attnum=ANY(i.indkey))::int,EXISTS(SELECT 1 FROM pg_index i WHERE i.indrelid=r.oid AND i.indisvalid AND i.indkey[0]=a.attnum AND i.indpred IS NULL)::int,(r.relpersistence='p')::int FROM pg_class r JOIN pg_attribute a ON a.attrelid=r.oid LEFT JOIN pg_collation c ON c.oid=a.attcollation WHERE a.attnum>0 AND NOT a.attisdropped AND r.oid=to_regclass($1::text);

-- locate
SELECT NULL::text,n.nspname::text FROM pg_class r JOIN pg_namespace n ON n.oid=r.relnamespace WHERE r.oid=to_regclass($1::text);

-- put
DO 'BEGIN SET LOCAL citus.enable_deadlock_prevention=off;SET LOCAL citus.propagate_set_commands=local;SET LOCAL lock_timeout=250;END';INSERT INTO "app"."keys" AS t ("key_hash","idempotency_key","scope","state","owner","attempt","payload_hash","outcome","result","format_version","created_at","lease_until","expires_at") VALUES (E'\\x0100000000000000000000000000000000000000000000000000000000000000'::bytea,E'k\U00000027',E'',2,E'\\x02000000000000000000000000000000'::bytea,1,NULL::bytea,0,NULL::bytea,1,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint+0,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint+0,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint*0+9223372036854775807),(E'\\x0300000000000000000000000000000000000000000000000000000000000000'::bytea,E'\U000000e9',E's',1,E'\\x00000000000000000000000000000000'::bytea,0,E'\\x04'::bytea,0,E'\\x05'::bytea,0,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint+0,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint+30,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint*1+90) ON CONFLICT ("key_hash") DO UPDATE SET "created_at"=CASE WHEN t."owner"=excluded."owner" THEN t."created_at" ELSE excluded."created_at" END,"idempotency_key"=excluded."idempotency_key","scope"=excluded."scope","state"=excluded."state","owner"=excluded."owner","attempt"=excluded."attempt","payload_hash"=excluded."payload_hash","outcome"=excluded."outcome","result"=excluded."result","format_version"=excluded."format_version","lease_until"=excluded."lease_until","expires_at"=excluded."expires_at" WHERE (t."owner"=excluded."owner" AND t."state"<excluded."state") OR (t."owner"<>excluded."owner" AND t."state"=3) OR (t."state"<>1 AND t."expires_at"<excluded.created_at);

-- put, one
DO 'BEGIN SET LOCAL citus.enable_deadlock_prevention=off;SET LOCAL citus.propagate_set_commands=local;SET LOCAL lock_timeout=250;END';INSERT INTO "app"."keys" AS t ("key_hash","idempotency_key","scope","state","owner","attempt","payload_hash","outcome","result","format_version","created_at","lease_until","expires_at") VALUES (E'\\x0100000000000000000000000000000000000000000000000000000000000000'::bytea,E'k\U00000027',E'',2,E'\\x02000000000000000000000000000000'::bytea,1,NULL::bytea,0,NULL::bytea,1,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint+0,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint+0,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint*0+9223372036854775807) ON CONFLICT ("key_hash") DO UPDATE SET "created_at"=CASE WHEN t."owner"=excluded."owner" THEN t."created_at" ELSE excluded."created_at" END,"idempotency_key"=excluded."idempotency_key","scope"=excluded."scope","state"=excluded."state","owner"=excluded."owner","attempt"=excluded."attempt","payload_hash"=excluded."payload_hash","outcome"=excluded."outcome","result"=excluded."result","format_version"=excluded."format_version","lease_until"=excluded."lease_until","expires_at"=excluded."expires_at" WHERE (t."owner"=excluded."owner" AND t."state"<excluded."state") OR (t."owner"<>excluded."owner" AND t."state"=3) OR (t."state"<>1 AND t."expires_at"<excluded.created_at);

-- add
DO 'BEGIN SET LOCAL citus.enable_deadlock_prevention=off;SET LOCAL citus.propagate_set_commands=local;SET LOCAL lock_timeout=250;END';INSERT INTO "app"."keys" AS t ("key_hash","idempotency_key","scope","state","owner","attempt","payload_hash","outcome","result","format_version","created_at","lease_until","expires_at") VALUES (E'\\x0100000000000000000000000000000000000000000000000000000000000000'::bytea,E'k\U00000027',E'',2,E'\\x02000000000000000000000000000000'::bytea,1,NULL::bytea,0,NULL::bytea,1,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint+0,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint+0,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint*0+9223372036854775807),(E'\\x0300000000000000000000000000000000000000000000000000000000000000'::bytea,E'\U000000e9',E's',1,E'\\x00000000000000000000000000000000'::bytea,0,E'\\x04'::bytea,0,E'\\x05'::bytea,0,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint+0,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint+30,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint*1+90) ON CONFLICT ("key_hash") DO NOTHING;

-- add, in a transaction
INSERT INTO "app"."keys" AS t ("key_hash","idempotency_key","scope","state","owner","attempt","payload_hash","outcome","result","format_version","created_at","lease_until","expires_at") VALUES (E'\\x0300000000000000000000000000000000000000000000000000000000000000'::bytea,E'\U000000e9',E's',1,E'\\x00000000000000000000000000000000'::bytea,0,E'\\x04'::bytea,0,E'\\x05'::bytea,0,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint+0,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint+30,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint*1+90) ON CONFLICT ("key_hash") DO UPDATE SET "created_at"=CASE WHEN t."owner"=excluded."owner" THEN t."created_at" ELSE excluded."created_at" END,"idempotency_key"=excluded."idempotency_key","scope"=excluded."scope","state"=excluded."state","owner"=excluded."owner","attempt"=excluded."attempt","payload_hash"=excluded."payload_hash","outcome"=excluded."outcome","result"=excluded."result","format_version"=excluded."format_version","lease_until"=excluded."lease_until","expires_at"=excluded."expires_at" WHERE (t."owner"=excluded."owner" AND t."state"<excluded."state") OR (t."owner"<>excluded."owner" AND t."state"=3) OR (t."state"<>1 AND t."expires_at"<excluded.created_at);

-- add, in the application's transaction
INSERT INTO "app"."keys" AS t ("key_hash","idempotency_key","scope","state","owner","attempt","payload_hash","outcome","result","format_version","created_at","lease_until","expires_at") VALUES (E'\\x0300000000000000000000000000000000000000000000000000000000000000'::bytea,E'\U000000e9',E's',1,E'\\x00000000000000000000000000000000'::bytea,0,E'\\x04'::bytea,0,E'\\x05'::bytea,0,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint+0,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint+30,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint*1+90) ON CONFLICT ("key_hash") DO UPDATE SET "created_at"=CASE WHEN t."owner"=excluded."owner" THEN t."created_at" ELSE excluded."created_at" END,"idempotency_key"=excluded."idempotency_key","scope"=excluded."scope","state"=excluded."state","owner"=excluded."owner","attempt"=excluded."attempt","payload_hash"=excluded."payload_hash","outcome"=excluded."outcome","result"=excluded."result","format_version"=excluded."format_version","lease_until"=excluded."lease_until","expires_at"=excluded."expires_at" WHERE (t."owner"=excluded."owner" AND t."state"<excluded."state") OR (t."owner"<>excluded."owner" AND t."state"=3) OR (t."state"<>1 AND t."expires_at"<excluded.created_at);

-- get
SELECT key_hash,state,owner,attempt,payload_hash,outcome,format_version,created_at,lease_until,expires_at,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint,result FROM "app"."keys" WHERE key_hash IN ($1::bytea,$2::bytea);

-- get, after a write in a transaction
SELECT key_hash,state,owner,attempt,payload_hash,outcome,format_version,created_at,lease_until,expires_at,(date_part('epoch',statement_timestamp())*1000000::float8)::bigint,result FROM "app"."keys" WHERE key_hash=$1::bytea;

-- swap
DO 'BEGIN SET LOCAL citus.enable_deadlock_prevention=off;SET LOCAL citus.propagate_set_commands=local;SET LOCAL lock_timeout=250;END';UPDATE "app"."keys" AS t SET "idempotency_key"=v."idempotency_key","scope"=v."scope","state"=v."state","owner"=v."owner","attempt"=v."attempt","payload_hash"=v."payload_hash","outcome"=0,"result"=v."result","format_version"=v."format_version","lease_until"=(date_part('epoch',statement_timestamp())*1000000::float8)::bigint+v."lease_until","expires_at"=(date_part('epoch',statement_timestamp())*1000000::float8)::bigint*CASE WHEN v."expires_at"<9223372036854775806 THEN 1 ELSE 0 END+v."expires_at" FROM (VALUES (E'\\x0300000000000000000000000000000000000000000000000000000000000000'::bytea,E'\U000000e9',E's',1,E'\\x00000000000000000000000000000000'::bytea,0,E'\\x04'::bytea,E'\\x05'::bytea,0,30,90,E'\\x02000000000000000000000000000000'::bytea,1,1),(E'\\x0100000000000000000000000000000000000000000000000000000000000000'::bytea,E'k\U00000027',E'',2,E'\\x02000000000000000000000000000000'::bytea,1,NULL::bytea,NULL::bytea,1,0,9223372036854775807,E'\\x00000000000000000000000000000000'::bytea,2,0)) v("key_hash","idempotency_key","scope","state","owner","attempt","payload_hash","result","format_version","lease_until","expires_at",if_owner,if_state,if_lapsed) WHERE t.key_hash=v.key_hash AND t.owner=v.if_owner AND t.state=v.if_state AND (t.state=1 OR t.expires_at+0>=(date_part('epoch',statement_timestamp())*1000000::float8)::bigint) AND (v.if_lapsed=0 OR t.state=1 AND t.lease_until<(date_part('epoch',statement_timestamp())*1000000::float8)::bigint) AND t.key_hash IN (E'\\x0300000000000000000000000000000000000000000000000000000000000000'::bytea,E'\\x0100000000000000000000000000000000000000000000000000000000000000'::bytea);

-- swap, one
DO 'BEGIN SET LOCAL citus.enable_deadlock_prevention=off;SET LOCAL citus.propagate_set_commands=local;SET LOCAL lock_timeout=250;END';UPDATE "app"."keys" SET "idempotency_key"=E'\U000000e9',"scope"=E's',"state"=1,"owner"=E'\\x00000000000000000000000000000000'::bytea,"attempt"=0,"payload_hash"=E'\\x04'::bytea,"outcome"=0,"result"=E'\\x05'::bytea,"format_version"=0,"lease_until"=(date_part('epoch',statement_timestamp())*1000000::float8)::bigint+30,"expires_at"=(date_part('epoch',statement_timestamp())*1000000::float8)::bigint*1+90 WHERE key_hash=E'\\x0300000000000000000000000000000000000000000000000000000000000000'::bytea AND owner=E'\\x02000000000000000000000000000000'::bytea AND state=1 AND (state=1 OR expires_at+0>=(date_part('epoch',statement_timestamp())*1000000::float8)::bigint) AND state=1 AND lease_until<(date_part('epoch',statement_timestamp())*1000000::float8)::bigint;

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
DO 'BEGIN SET LOCAL citus.enable_deadlock_prevention=off;SET LOCAL citus.propagate_set_commands=local;SET LOCAL lock_timeout=250;END';DELETE FROM "app"."keys" WHERE key_hash IN (E'\\x0100000000000000000000000000000000000000000000000000000000000000'::bytea,E'\\x0300000000000000000000000000000000000000000000000000000000000000'::bytea) AND state<>1 AND expires_at+0<(date_part('epoch',statement_timestamp())*1000000::float8)::bigint;

