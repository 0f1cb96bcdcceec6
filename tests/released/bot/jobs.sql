BEGIN TRANSACTION;
CREATE TABLE application_versions (
    version_id TEXT NOT NULL PRIMARY KEY,
    version_name TEXT NOT NULL UNIQUE,
    version_timestamp INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    created_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000)
, "application_name" TEXT DEFAULT NULL);
INSERT INTO "application_versions" VALUES('516d40b0-8c75-4758-a7e2-ec5e811d64ff','1',1798679313000,1798679313000,'kernelopt');
CREATE TABLE dbos_migrations (version INTEGER NOT NULL PRIMARY KEY);
INSERT INTO "dbos_migrations" VALUES(142);
CREATE TABLE "durable_object_state" (
    "application_name" TEXT NOT NULL,
    "object_name" TEXT NOT NULL,
    "object_id" TEXT NOT NULL,
    "key" TEXT NOT NULL,
    "value" TEXT NOT NULL,
    "serialization" TEXT,
    "updated_at" INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    PRIMARY KEY ("application_name", "object_name", "object_id", "key")
);
CREATE TABLE "external_objects" (
    "object_key" TEXT NOT NULL,
    "store_id" TEXT NOT NULL,
    "workflow_uuid" TEXT NOT NULL,
    "created_at" INTEGER NOT NULL,
    PRIMARY KEY ("store_id", "object_key")
);
CREATE TABLE notifications (
    message_uuid TEXT NOT NULL DEFAULT (hex(randomblob(16))) PRIMARY KEY,
    destination_uuid TEXT NOT NULL,
    topic TEXT,
    message TEXT NOT NULL,
    created_at_epoch_ms INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000), "serialization" TEXT DEFAULT NULL, "consumed" BOOLEAN NOT NULL DEFAULT FALSE, consumed_by_function_id INTEGER,
    FOREIGN KEY (destination_uuid) REFERENCES workflow_status(workflow_uuid) 
        ON UPDATE CASCADE ON DELETE CASCADE
);
CREATE TABLE "operation_outputs" (
    workflow_uuid TEXT NOT NULL,
    function_id INTEGER NOT NULL,
    function_name TEXT NOT NULL DEFAULT '',
    output TEXT,
    error TEXT,
    child_workflow_id TEXT,
    started_at_epoch_ms INTEGER,
    completed_at_epoch_ms INTEGER,
    serialization TEXT,
    application_name TEXT DEFAULT NULL,
    retention_timestamp INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    PRIMARY KEY (workflow_uuid, function_id)
);
INSERT INTO "operation_outputs" VALUES('finished:triage:0',1,'work','{"delivery":"finished","event":{"kind":"change","repository":"writer/models","number":1,"at":"2026-12-31T01:08:31Z","command":null,"comment_id":0,"author":null},"stage":"run","attempt":0,"delay_s":0.0}',NULL,NULL,1798679315414,1798679315431,'portable_json','kernelopt',1798679315000);
INSERT INTO "operation_outputs" VALUES('finished:triage:0',2,'task',NULL,NULL,'finished:run:0',1798679315437,1798679315442,NULL,'kernelopt',1798679315000);
INSERT INTO "operation_outputs" VALUES('finished:run:0',1,'work','null',NULL,NULL,1798679315840,1798679316391,'portable_json','kernelopt',1798679316000);
INSERT INTO "operation_outputs" VALUES('help:triage:0',1,'work','null',NULL,NULL,1798679316929,1798679316974,'portable_json','kernelopt',1798679316000);
INSERT INTO "operation_outputs" VALUES('interrupted:triage:0',1,'work','{"delivery":"interrupted","event":{"kind":"comment","repository":"writer/models","number":2,"at":"2026-12-31T01:08:37Z","command":{"verb":"run","sha":null,"paths":[]},"comment_id":1004,"author":{"login":"writer","type":"User"}},"stage":"run","attempt":0,"delay_s":0.0}',NULL,NULL,1798679317458,1798679317484,'portable_json','kernelopt',1798679317000);
INSERT INTO "operation_outputs" VALUES('interrupted:triage:0',2,'task',NULL,NULL,'interrupted:run:0',1798679317487,1798679317490,NULL,'kernelopt',1798679317000);
INSERT INTO "operation_outputs" VALUES('waiting:triage:0',1,'work','{"delivery":"waiting","event":{"kind":"change","repository":"writer/models","number":3,"at":"2026-12-31T01:08:31Z","command":null,"comment_id":0,"author":null},"stage":"run","attempt":0,"delay_s":0.0}',NULL,NULL,1798679318492,1798679318500,'portable_json','kernelopt',1798679318000);
INSERT INTO "operation_outputs" VALUES('waiting:triage:0',2,'task',NULL,NULL,'waiting:run:0',1798679318503,1798679318504,NULL,'kernelopt',1798679318000);
CREATE TABLE queues (
    queue_id TEXT PRIMARY KEY DEFAULT (hex(randomblob(16))),
    name TEXT NOT NULL UNIQUE,
    concurrency INTEGER,
    worker_concurrency INTEGER,
    rate_limit_max INTEGER,
    rate_limit_period_sec REAL,
    priority_enabled BOOLEAN NOT NULL DEFAULT FALSE,
    partition_queue BOOLEAN NOT NULL DEFAULT FALSE,
    polling_interval_sec REAL NOT NULL DEFAULT 1.0,
    created_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    updated_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000)
, "application_name" TEXT DEFAULT NULL, "partition_concurrency" INTEGER DEFAULT NULL, "partition_worker_concurrency" INTEGER DEFAULT NULL, "partition_rate_limit_max" INTEGER DEFAULT NULL, "partition_rate_limit_period_sec" REAL DEFAULT NULL);
INSERT INTO "queues" VALUES('FA811752B65E75537C0FBF23489EAE8E','triage',NULL,2,NULL,NULL,1,1,0.5,1798679313000,1798679313868,'kernelopt',1,NULL,NULL,NULL);
INSERT INTO "queues" VALUES('7BFD79A995BB6A7E0EA8212CB3A47BF1','run',NULL,1,NULL,NULL,1,1,0.5,1798679313000,1798679313880,'kernelopt',1,NULL,NULL,NULL);
CREATE TABLE streams (
    workflow_uuid TEXT NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL,
    "offset" INTEGER NOT NULL, function_id INTEGER NOT NULL DEFAULT 0, "serialization" TEXT DEFAULT NULL,
    PRIMARY KEY (workflow_uuid, key, "offset"),
    FOREIGN KEY (workflow_uuid) REFERENCES workflow_status(workflow_uuid) 
        ON UPDATE CASCADE ON DELETE CASCADE
);
CREATE TABLE workflow_events (
    workflow_uuid TEXT NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL, "serialization" TEXT DEFAULT NULL,
    PRIMARY KEY (workflow_uuid, key),
    FOREIGN KEY (workflow_uuid) REFERENCES workflow_status(workflow_uuid) 
        ON UPDATE CASCADE ON DELETE CASCADE
);
CREATE TABLE workflow_events_history (
    workflow_uuid TEXT NOT NULL,
    function_id INTEGER NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL, "serialization" TEXT DEFAULT NULL,
    PRIMARY KEY (workflow_uuid, function_id, key),
    FOREIGN KEY (workflow_uuid) REFERENCES workflow_status(workflow_uuid)
        ON UPDATE CASCADE ON DELETE CASCADE
);
CREATE TABLE workflow_input (
    workflow_uuid TEXT NOT NULL PRIMARY KEY,
    inputs TEXT,
    retention_timestamp INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000)
);
INSERT INTO "workflow_input" VALUES('finished:triage:0','{"namedArgs":{},"positionalArgs":[{"delivery":"finished","event":{"kind":"change","repository":"writer/models","number":1,"at":"2026-12-31T01:08:31Z","command":null,"comment_id":0,"author":null},"stage":"triage","attempt":0,"delay_s":0.0}]}',1798679314000);
INSERT INTO "workflow_input" VALUES('finished:run:0','{"namedArgs":{},"positionalArgs":[{"delivery":"finished","event":{"kind":"change","repository":"writer/models","number":1,"at":"2026-12-31T01:08:31Z","command":null,"comment_id":0,"author":null},"stage":"run","attempt":0,"delay_s":0.0}]}',1798679315000);
INSERT INTO "workflow_input" VALUES('help:triage:0','{"namedArgs":{},"positionalArgs":[{"delivery":"help","event":{"kind":"comment","repository":"writer/models","number":1,"at":"2026-12-31T01:08:36Z","command":{"verb":"help","sha":null,"paths":[]},"comment_id":1002,"author":{"login":"writer","type":"User"}},"stage":"triage","attempt":0,"delay_s":0.0}]}',1798679316000);
INSERT INTO "workflow_input" VALUES('interrupted:triage:0','{"namedArgs":{},"positionalArgs":[{"delivery":"interrupted","event":{"kind":"comment","repository":"writer/models","number":2,"at":"2026-12-31T01:08:37Z","command":{"verb":"run","sha":null,"paths":[]},"comment_id":1004,"author":{"login":"writer","type":"User"}},"stage":"triage","attempt":0,"delay_s":0.0}]}',1798679317000);
INSERT INTO "workflow_input" VALUES('interrupted:run:0','{"namedArgs":{},"positionalArgs":[{"delivery":"interrupted","event":{"kind":"comment","repository":"writer/models","number":2,"at":"2026-12-31T01:08:37Z","command":{"verb":"run","sha":null,"paths":[]},"comment_id":1004,"author":{"login":"writer","type":"User"}},"stage":"run","attempt":0,"delay_s":0.0}]}',1798679317000);
INSERT INTO "workflow_input" VALUES('waiting:triage:0','{"namedArgs":{},"positionalArgs":[{"delivery":"waiting","event":{"kind":"change","repository":"writer/models","number":3,"at":"2026-12-31T01:08:31Z","command":null,"comment_id":0,"author":null},"stage":"triage","attempt":0,"delay_s":0.0}]}',1798679318000);
INSERT INTO "workflow_input" VALUES('waiting:run:0','{"namedArgs":{},"positionalArgs":[{"delivery":"waiting","event":{"kind":"change","repository":"writer/models","number":3,"at":"2026-12-31T01:08:31Z","command":null,"comment_id":0,"author":null},"stage":"run","attempt":0,"delay_s":0.0}]}',1798679318000);
CREATE TABLE workflow_output (
    workflow_uuid TEXT NOT NULL PRIMARY KEY,
    output TEXT,
    error TEXT,
    retention_timestamp INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000)
);
INSERT INTO "workflow_output" VALUES('finished:triage:0','null',NULL,1798679315000);
INSERT INTO "workflow_output" VALUES('finished:run:0','null',NULL,1798679316000);
INSERT INTO "workflow_output" VALUES('help:triage:0','null',NULL,1798679316000);
INSERT INTO "workflow_output" VALUES('interrupted:triage:0','null',NULL,1798679317000);
INSERT INTO "workflow_output" VALUES('waiting:triage:0','null',NULL,1798679318000);
CREATE TABLE workflow_schedules (
    schedule_id TEXT PRIMARY KEY,
    schedule_name TEXT NOT NULL UNIQUE,
    workflow_name TEXT NOT NULL,
    workflow_class_name TEXT,
    schedule TEXT NOT NULL,
    status TEXT NOT NULL DEFAULT 'ACTIVE',
    context TEXT NOT NULL
, "last_fired_at" TEXT DEFAULT NULL, "automatic_backfill" BOOLEAN NOT NULL DEFAULT FALSE, "cron_timezone" TEXT DEFAULT NULL, "queue_name" TEXT DEFAULT NULL, "application_name" TEXT DEFAULT NULL, "object_name" TEXT DEFAULT NULL, "object_id" TEXT DEFAULT NULL, "queue_partition_key" TEXT DEFAULT NULL);
CREATE TABLE workflow_status (
    workflow_uuid TEXT PRIMARY KEY,
    status TEXT,
    name TEXT,
    authenticated_user TEXT,
    assumed_role TEXT,
    authenticated_roles TEXT,
    request TEXT,
    output TEXT,
    error TEXT,
    executor_id TEXT,
    created_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    updated_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    application_version TEXT,
    application_id TEXT,
    class_name TEXT DEFAULT NULL,
    config_name TEXT DEFAULT NULL,
    recovery_attempts INTEGER DEFAULT 0,
    queue_name TEXT,
    workflow_timeout_ms INTEGER,
    workflow_deadline_epoch_ms INTEGER,
    inputs TEXT,
    started_at_epoch_ms INTEGER,
    deduplication_id TEXT,
    priority INTEGER NOT NULL DEFAULT 0
, queue_partition_key TEXT, forked_from TEXT, "owner_xid" TEXT DEFAULT NULL, "parent_workflow_id" TEXT DEFAULT NULL, "serialization" TEXT DEFAULT NULL, "delay_until_epoch_ms" BIGINT DEFAULT NULL, "was_forked_from" BOOLEAN NOT NULL DEFAULT FALSE, "rate_limited" BOOLEAN NOT NULL DEFAULT FALSE, "completed_at" BIGINT, "attributes" TEXT, "schedule_name" TEXT, "debounce_deadline_epoch_ms" BIGINT DEFAULT NULL, "is_debounced" BOOLEAN NOT NULL DEFAULT FALSE, "application_name" TEXT DEFAULT NULL, "creator_xid" TEXT DEFAULT NULL, "suspend_key" TEXT DEFAULT NULL, "archive_pending" BOOLEAN DEFAULT NULL, "result_waiter_ids" TEXT DEFAULT NULL, "object_name" TEXT DEFAULT NULL, "object_id" TEXT DEFAULT NULL);
INSERT INTO "workflow_status" VALUES('finished:triage:0','SUCCESS','task',NULL,NULL,NULL,NULL,NULL,NULL,'238604173060951559',1798679314000,1798679315000,'1','',NULL,NULL,1,'triage',NULL,NULL,NULL,1798679315000,NULL,0,'writer/models#1',NULL,NULL,NULL,'portable_json',NULL,0,0,1798679315000,'null',NULL,NULL,0,'kernelopt','795fc3ee-fd95-4c64-a608-7e87811826d8',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('finished:run:0','SUCCESS','task',NULL,NULL,NULL,NULL,NULL,NULL,'238604173060951559',1798679315000,1798679316000,'1','',NULL,NULL,1,'run',NULL,NULL,NULL,1798679315000,NULL,0,'writer/models#1',NULL,NULL,'finished:triage:0','portable_json',NULL,0,0,1798679316000,'null',NULL,NULL,0,'kernelopt','35a350b9-3ef3-4ad4-af4e-9bb0bab3f945',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('help:triage:0','SUCCESS','task',NULL,NULL,NULL,NULL,NULL,NULL,'238604173060951559',1798679316000,1798679316000,'1','',NULL,NULL,1,'triage',NULL,NULL,NULL,1798679316000,NULL,0,'writer/models#1',NULL,NULL,NULL,'portable_json',NULL,0,0,1798679316000,'null',NULL,NULL,0,'kernelopt','0574dafb-977c-431a-b009-1dd15b10fbf8',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('interrupted:triage:0','SUCCESS','task',NULL,NULL,NULL,NULL,NULL,NULL,'238604173060951559',1798679317000,1798679317000,'1','',NULL,NULL,1,'triage',NULL,NULL,NULL,1798679317000,NULL,0,'writer/models#2',NULL,NULL,NULL,'portable_json',NULL,0,0,1798679317000,'null',NULL,NULL,0,'kernelopt','e63634ec-57aa-45a6-a84f-7cceb7de79f3',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('interrupted:run:0','PENDING','task',NULL,NULL,NULL,NULL,NULL,NULL,'238604173060951559',1798679317000,1798679317000,'1','',NULL,NULL,1,'run',NULL,NULL,NULL,1798679317000,NULL,0,'writer/models#2',NULL,'0e8af3df-af2c-4295-a6d7-bb720fe9fe3e','interrupted:triage:0','portable_json',NULL,0,0,NULL,'null',NULL,NULL,0,'kernelopt','56fb9cdc-b7c6-4e60-86f9-7e2602371d75',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('waiting:triage:0','SUCCESS','task',NULL,NULL,NULL,NULL,NULL,NULL,'238604173060951559',1798679318000,1798679318000,'1','',NULL,NULL,1,'triage',NULL,NULL,NULL,1798679318000,NULL,0,'writer/models#3',NULL,NULL,NULL,'portable_json',NULL,0,0,1798679318000,'null',NULL,NULL,0,'kernelopt','b9e44ecb-8a73-4d3a-aecd-ca180864d776',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('waiting:run:0','ENQUEUED','task',NULL,NULL,NULL,NULL,NULL,NULL,'238604173060951559',1798679318000,1798679318000,'1','',NULL,NULL,0,'run',NULL,NULL,NULL,NULL,NULL,0,'writer/models#3',NULL,NULL,'waiting:triage:0','portable_json',NULL,0,0,NULL,'null',NULL,NULL,0,'kernelopt','9c9e484e-f1db-4c67-b6ab-6f57f758769d',NULL,NULL,NULL,NULL,NULL);
CREATE INDEX workflow_status_created_at_index ON workflow_status (created_at);
CREATE INDEX idx_workflow_topic ON notifications (destination_uuid, topic);
CREATE INDEX "idx_workflow_status_delayed" ON "workflow_status" ("delay_until_epoch_ms") WHERE status = 'DELAYED';
CREATE INDEX "idx_workflow_status_forked_from" ON "workflow_status" ("forked_from") WHERE "forked_from" IS NOT NULL;
CREATE INDEX "idx_workflow_status_parent_workflow_id" ON "workflow_status" ("parent_workflow_id") WHERE "parent_workflow_id" IS NOT NULL;
CREATE UNIQUE INDEX "uq_workflow_status_dedup_id" ON "workflow_status" ("queue_name", "deduplication_id") WHERE "deduplication_id" IS NOT NULL;
CREATE INDEX "idx_workflow_status_pending" ON "workflow_status" ("created_at") WHERE "status" = 'PENDING';
CREATE INDEX "idx_workflow_status_failed" ON "workflow_status" ("status", "created_at") WHERE "status" IN ('ERROR', 'CANCELLED', 'MAX_RECOVERY_ATTEMPTS_EXCEEDED');
CREATE INDEX "idx_workflow_status_rate_limited" ON "workflow_status" ("queue_name", "started_at_epoch_ms") WHERE "rate_limited" = TRUE;
CREATE INDEX "idx_workflow_status_completed_at" ON "workflow_status" ("completed_at") WHERE "completed_at" IS NOT NULL;
CREATE INDEX "idx_workflow_status_started_at" ON "workflow_status" ("started_at_epoch_ms") WHERE "started_at_epoch_ms" IS NOT NULL;
CREATE INDEX "idx_workflow_status_schedule_name" ON "workflow_status" ("schedule_name") WHERE "schedule_name" IS NOT NULL;
CREATE UNIQUE INDEX "uq_application_versions_owner_version"
    ON application_versions ("application_name", "version_name")
    WHERE "application_name" IS NOT NULL;
CREATE UNIQUE INDEX "uq_application_versions_unclaimed_version"
    ON application_versions ("version_name")
    WHERE "application_name" IS NULL;
CREATE INDEX idx_workflow_input_retention
    ON workflow_input (retention_timestamp);
CREATE INDEX idx_workflow_output_retention
    ON workflow_output (retention_timestamp);
CREATE INDEX idx_operation_outputs_retention
    ON operation_outputs (retention_timestamp);
CREATE INDEX "idx_workflow_status_in_flight_v2" ON "workflow_status" ("queue_name", "status", "priority", "created_at", "application_name") WHERE "status" IN ('ENQUEUED', 'PENDING');
CREATE INDEX "idx_workflow_status_partition_dequeue_v3" ON "workflow_status" ("queue_name", "status", "queue_partition_key", "priority", "created_at", "workflow_uuid", "application_name") WHERE "status" IN ('ENQUEUED', 'PENDING') AND "queue_partition_key" IS NOT NULL;
CREATE INDEX "idx_operation_outputs_completed_at_function_name_v2" ON "operation_outputs" ("completed_at_epoch_ms", "function_name", "application_name");
CREATE INDEX "idx_application_versions_timestamp" ON "application_versions" ("version_timestamp" DESC);
CREATE INDEX "idx_application_versions_owner_timestamp" ON "application_versions" ("application_name", "version_timestamp" DESC);
CREATE INDEX "idx_workflow_status_suspended" ON "workflow_status" ("delay_until_epoch_ms") WHERE "status" = 'SUSPENDED';
CREATE INDEX "idx_workflow_status_deadline_v2" ON "workflow_status" ("workflow_deadline_epoch_ms") WHERE "status" IN ('ENQUEUED', 'PENDING', 'DELAYED', 'SUSPENDED') AND "workflow_deadline_epoch_ms" IS NOT NULL;
CREATE INDEX "idx_external_objects_store_created_at" ON "external_objects" ("store_id", "created_at");
CREATE INDEX "idx_workflow_status_archive_pending" ON "workflow_status" ("application_name", "completed_at", "workflow_uuid") WHERE "archive_pending" IS TRUE;
CREATE INDEX "idx_workflow_status_object" ON "workflow_status" ("object_name", "created_at", "application_name") WHERE "object_name" IS NOT NULL;
CREATE INDEX "idx_workflow_status_object_id" ON "workflow_status" ("object_id", "created_at", "application_name") WHERE "object_id" IS NOT NULL;
COMMIT;
