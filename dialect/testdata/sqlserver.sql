-- create
CREATE TABLE [app].[keys] (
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
CREATE INDEX [idx_keys_expires_at] ON [app].[keys] ([expires_at]);

-- mend
ALTER TABLE [app].[keys] ALTER COLUMN [idempotency_key] nvarchar(1000) COLLATE Latin1_General_100_BIN2 NOT NULL;
ALTER TABLE [app].[keys] ADD CONSTRAINT [pk_keys] PRIMARY KEY ([key_hash]);
CREATE INDEX [idx_keys_expires_at] ON [app].[keys] ([expires_at]);

-- catalog
SELECT c.name,TYPE_NAME(c.system_type_id)+CASE WHEN c.max_length=-1 THEN '(max)' WHEN TYPE_NAME(c.system_type_id) LIKE 'n%char' THEN CONCAT('(',c.max_length/2,')') WHEN TYPE_NAME(c.system_type_id) LIKE '%binary' THEN CONCAT('(',c.max_length,')') ELSE '' END,c.collation_name,CASE WHEN c.is_nullable=0 AND c.default_object_id=0 AND c.is_identity=0 AND c.is_computed=0 AND TYPE_NAME(c.system_type_id)<>'timestamp' THEN 1 ELSE 0 END,CASE WHEN EXISTS(SELECT 1 FROM sys.indexes i JOIN sys.index_columns k ON k.object_id=i.object_id AND k.index_id=i.index_id WHERE i.object_id=c.object_id AND k.column_id=c.column_id AND i.is_primary_key=1) THEN 1 ELSE 0 END,CASE WHEN EXISTS(SELECT 1 FROM sys.indexes i JOIN sys.index_columns k ON k.object_id=i.object_id AND k.index_id=i.index_id WHERE i.object_id=c.object_id AND k.column_id=c.column_id AND i.is_unique=1 AND i.is_primary_key=0 AND k.key_ordinal>0) THEN 1 ELSE 0 END,CASE WHEN EXISTS(SELECT 1 FROM sys.indexes i JOIN sys.index_columns k ON k.object_id=i.object_id AND k.index_id=i.index_id WHERE i.object_id=c.object_id AND k.column_id=c.column_id AND k.key_ordinal=1) THEN 1 ELSE 0 END,1 FROM sys.columns c WHERE c.object_id=OBJECT_ID(@p1,'U');

-- put, shared
SET LOCK_TIMEOUT 250;MERGE INTO [app].[keys] WITH (UPDLOCK, HOLDLOCK) AS t USING (SELECT v.key_hash,v.idempotency_key,v.scope,v.state,v.owner,v.attempt,v.payload_hash,v.outcome,v.result,v.format_version,c.now+v.created_at,c.now+v.lease_until,CASE v.expires_at WHEN 9223372036854775807 THEN v.expires_at ELSE c.now+v.expires_at END FROM (SELECT DATEDIFF_BIG(MICROSECOND,CAST('1970-01-01' AS datetime2),SYSUTCDATETIME()) AS now) AS c CROSS JOIN (VALUES (@p1,@p2,@p3,@p4,@p5,@p6,CAST(NULL AS varbinary(1)),@p7,CAST(NULL AS varbinary(1)),@p8,@p9,@p10,@p11),(@p12,@p13,@p14,@p15,@p16,@p17,@p18,@p19,@p20,@p21,@p22,@p23,@p24)) AS v ([key_hash],[idempotency_key],[scope],[state],[owner],[attempt],[payload_hash],[outcome],[result],[format_version],[created_at],[lease_until],[expires_at])) AS excluded ([key_hash],[idempotency_key],[scope],[state],[owner],[attempt],[payload_hash],[outcome],[result],[format_version],[created_at],[lease_until],[expires_at]) ON t.[key_hash] = excluded.[key_hash] WHEN MATCHED AND ((t.[owner]=excluded.[owner] AND t.[state]<excluded.[state]) OR (t.[owner]<>excluded.[owner] AND t.[state]=3) OR t.[expires_at]<DATEDIFF_BIG(MICROSECOND,CAST('1970-01-01' AS datetime2),SYSUTCDATETIME())) THEN UPDATE SET [created_at]=CASE WHEN t.[owner]=excluded.[owner] THEN t.[created_at] ELSE excluded.[created_at] END,[state]=excluded.[state],[owner]=excluded.[owner],[attempt]=excluded.[attempt],[payload_hash]=excluded.[payload_hash],[outcome]=excluded.[outcome],[result]=excluded.[result],[format_version]=excluded.[format_version],[lease_until]=excluded.[lease_until],[expires_at]=excluded.[expires_at] WHEN NOT MATCHED THEN INSERT ([key_hash],[idempotency_key],[scope],[state],[owner],[attempt],[payload_hash],[outcome],[result],[format_version],[created_at],[lease_until],[expires_at]) VALUES (excluded.[key_hash],excluded.[idempotency_key],excluded.[scope],excluded.[state],excluded.[owner],excluded.[attempt],excluded.[payload_hash],excluded.[outcome],excluded.[result],excluded.[format_version],excluded.[created_at],excluded.[lease_until],excluded.[expires_at]);

-- put, lone
MERGE INTO [app].[keys] WITH (UPDLOCK, HOLDLOCK) AS t USING (SELECT v.key_hash,v.idempotency_key,v.scope,v.state,v.owner,v.attempt,v.payload_hash,v.outcome,v.result,v.format_version,c.now+v.created_at,c.now+v.lease_until,CASE v.expires_at WHEN 9223372036854775807 THEN v.expires_at ELSE c.now+v.expires_at END FROM (SELECT DATEDIFF_BIG(MICROSECOND,CAST('1970-01-01' AS datetime2),SYSUTCDATETIME()) AS now) AS c CROSS JOIN (VALUES (@p1,@p2,@p3,@p4,@p5,@p6,CAST(NULL AS varbinary(1)),@p7,CAST(NULL AS varbinary(1)),@p8,@p9,@p10,@p11)) AS v ([key_hash],[idempotency_key],[scope],[state],[owner],[attempt],[payload_hash],[outcome],[result],[format_version],[created_at],[lease_until],[expires_at])) AS excluded ([key_hash],[idempotency_key],[scope],[state],[owner],[attempt],[payload_hash],[outcome],[result],[format_version],[created_at],[lease_until],[expires_at]) ON t.[key_hash] = excluded.[key_hash] WHEN MATCHED AND ((t.[owner]=excluded.[owner] AND t.[state]<excluded.[state]) OR (t.[owner]<>excluded.[owner] AND t.[state]=3) OR t.[expires_at]<DATEDIFF_BIG(MICROSECOND,CAST('1970-01-01' AS datetime2),SYSUTCDATETIME())) THEN UPDATE SET [created_at]=CASE WHEN t.[owner]=excluded.[owner] THEN t.[created_at] ELSE excluded.[created_at] END,[state]=excluded.[state],[owner]=excluded.[owner],[attempt]=excluded.[attempt],[payload_hash]=excluded.[payload_hash],[outcome]=excluded.[outcome],[result]=excluded.[result],[format_version]=excluded.[format_version],[lease_until]=excluded.[lease_until],[expires_at]=excluded.[expires_at] WHEN NOT MATCHED THEN INSERT ([key_hash],[idempotency_key],[scope],[state],[owner],[attempt],[payload_hash],[outcome],[result],[format_version],[created_at],[lease_until],[expires_at]) VALUES (excluded.[key_hash],excluded.[idempotency_key],excluded.[scope],excluded.[state],excluded.[owner],excluded.[attempt],excluded.[payload_hash],excluded.[outcome],excluded.[result],excluded.[format_version],excluded.[created_at],excluded.[lease_until],excluded.[expires_at]);

-- put, in the caller's transaction
MERGE INTO [app].[keys] WITH (UPDLOCK, HOLDLOCK) AS t USING (SELECT v.key_hash,v.idempotency_key,v.scope,v.state,v.owner,v.attempt,v.payload_hash,v.outcome,v.result,v.format_version,c.now+v.created_at,c.now+v.lease_until,CASE v.expires_at WHEN 9223372036854775807 THEN v.expires_at ELSE c.now+v.expires_at END FROM (SELECT DATEDIFF_BIG(MICROSECOND,CAST('1970-01-01' AS datetime2),SYSUTCDATETIME()) AS now) AS c CROSS JOIN (VALUES (@p1,@p2,@p3,@p4,@p5,@p6,@p7,@p8,@p9,@p10,@p11,@p12,@p13)) AS v ([key_hash],[idempotency_key],[scope],[state],[owner],[attempt],[payload_hash],[outcome],[result],[format_version],[created_at],[lease_until],[expires_at])) AS excluded ([key_hash],[idempotency_key],[scope],[state],[owner],[attempt],[payload_hash],[outcome],[result],[format_version],[created_at],[lease_until],[expires_at]) ON t.[key_hash] = excluded.[key_hash] WHEN MATCHED AND ((t.[owner]=excluded.[owner] AND t.[state]<excluded.[state]) OR (t.[owner]<>excluded.[owner] AND t.[state]=3) OR t.[expires_at]<DATEDIFF_BIG(MICROSECOND,CAST('1970-01-01' AS datetime2),SYSUTCDATETIME())) THEN UPDATE SET [created_at]=CASE WHEN t.[owner]=excluded.[owner] THEN t.[created_at] ELSE excluded.[created_at] END,[state]=excluded.[state],[owner]=excluded.[owner],[attempt]=excluded.[attempt],[payload_hash]=excluded.[payload_hash],[outcome]=excluded.[outcome],[result]=excluded.[result],[format_version]=excluded.[format_version],[lease_until]=excluded.[lease_until],[expires_at]=excluded.[expires_at] WHEN NOT MATCHED THEN INSERT ([key_hash],[idempotency_key],[scope],[state],[owner],[attempt],[payload_hash],[outcome],[result],[format_version],[created_at],[lease_until],[expires_at]) VALUES (excluded.[key_hash],excluded.[idempotency_key],excluded.[scope],excluded.[state],excluded.[owner],excluded.[attempt],excluded.[payload_hash],excluded.[outcome],excluded.[result],excluded.[format_version],excluded.[created_at],excluded.[lease_until],excluded.[expires_at]);

-- get, shared
SET LOCK_TIMEOUT 250;SELECT key_hash,state,owner,attempt,payload_hash,outcome,format_version,created_at,lease_until,expires_at,DATEDIFF_BIG(MICROSECOND,CAST('1970-01-01' AS datetime2),SYSUTCDATETIME()),result FROM [app].[keys] WITH (READCOMMITTED) WHERE key_hash IN (@p1,@p2);

-- get, after a write in a transaction
SELECT key_hash,state,owner,attempt,payload_hash,outcome,format_version,created_at,lease_until,expires_at,DATEDIFF_BIG(MICROSECOND,CAST('1970-01-01' AS datetime2),SYSUTCDATETIME()),result FROM [app].[keys] WITH (UPDLOCK, HOLDLOCK) WHERE key_hash=@p1;

-- swap
UPDATE [app].[keys] SET state=@p1,owner=@p2,attempt=@p3,outcome=@p4,result=@p5,format_version=@p6,lease_until=DATEDIFF_BIG(MICROSECOND,CAST('1970-01-01' AS datetime2),SYSUTCDATETIME())+@p7,expires_at=DATEDIFF_BIG(MICROSECOND,CAST('1970-01-01' AS datetime2),SYSUTCDATETIME())+@p8 WHERE key_hash=@p9 AND owner=@p10 AND state=@p11 AND expires_at>=DATEDIFF_BIG(MICROSECOND,CAST('1970-01-01' AS datetime2),SYSUTCDATETIME()) AND lease_until<DATEDIFF_BIG(MICROSECOND,CAST('1970-01-01' AS datetime2),SYSUTCDATETIME());

-- scan
SELECT key_hash,state,owner,attempt,payload_hash,outcome,format_version,created_at,lease_until,expires_at,DATEDIFF_BIG(MICROSECOND,CAST('1970-01-01' AS datetime2),SYSUTCDATETIME()),CAST(idempotency_key AS nvarchar(max)),CAST(scope AS nvarchar(max)) FROM [app].[keys] WHERE key_hash>@p1 AND state=1 ORDER BY key_hash OFFSET 0 ROWS FETCH NEXT 10 ROWS ONLY;

-- now
SELECT DATEDIFF_BIG(MICROSECOND,CAST('1970-01-01' AS datetime2),SYSUTCDATETIME());

-- savepoint
SAVE TRANSACTION s;
ROLLBACK TRANSACTION s;

-- purge
SELECT key_hash FROM [app].[keys] WHERE expires_at<DATEDIFF_BIG(MICROSECOND,CAST('1970-01-01' AS datetime2),SYSUTCDATETIME()) ORDER BY expires_at OFFSET 0 ROWS FETCH NEXT 10 ROWS ONLY;
SELECT key_hash FROM [app].[keys] WITH (UPDLOCK, ROWLOCK, READPAST) WHERE key_hash IN (@p1,@p2) AND expires_at<DATEDIFF_BIG(MICROSECOND,CAST('1970-01-01' AS datetime2),SYSUTCDATETIME());
DELETE FROM [app].[keys] WHERE key_hash IN (@p1,@p2) AND expires_at<DATEDIFF_BIG(MICROSECOND,CAST('1970-01-01' AS datetime2),SYSUTCDATETIME());

