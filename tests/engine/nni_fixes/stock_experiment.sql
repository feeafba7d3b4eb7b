-- Written by stock NNI 3.0, with its id and folder renamed and older profile revisions left out.
BEGIN TRANSACTION;
CREATE TABLE ExperimentProfile (
    params text,
    id text,
    execDuration integer,
    startTime integer,
    endTime integer,
    logDir text,
    nextSequenceId integer,
    revision integer);
INSERT INTO "ExperimentProfile" VALUES('{"experimentType":"hpo","searchSpace":{"x":{"_type":"choice","_value":[1]}},"trialCommand":"python trial.py","trialCodeDirectory":"/workspace","trialConcurrency":1,"maxTrialNumber":4,"useAnnotation":false,"debug":false,"logLevel":"info","experimentWorkingDirectory":"/workspace/home/nni-experiments","tuner":{"className":"spy.SpyTuner","codeDirectory":"/workspace","classArgs":{"optimize_mode":"maximize"}},"trainingService":{"platform":"local","trialCommand":"python trial.py","trialCodeDirectory":"/workspace","debug":false,"maxTrialNumberPerGpu":1,"reuseMode":false}}','stock',11,1798189368296,1798189384261,'/workspace/home/nni-experiments/stock',4,9);
CREATE TABLE MetricData (timestamp integer, trialJobId text, parameterId text, type text, sequence integer, data text);
INSERT INTO "MetricData" VALUES(1798189376415,'N2GRp','1','PERIODICAL',0,'"1"');
INSERT INTO "MetricData" VALUES(1798189376422,'N2GRp','1','FINAL',0,'"1"');
INSERT INTO "MetricData" VALUES(1798189376438,'AuVYZ','0','PERIODICAL',0,'"0"');
INSERT INTO "MetricData" VALUES(1798189376447,'AuVYZ','0','FINAL',0,'"0"');
INSERT INTO "MetricData" VALUES(1798189379458,'mjzhh','2','PERIODICAL',0,'"2"');
CREATE TABLE TrialJobEvent (
    timestamp integer,
    trialJobId text,
    event text,
    data text,
    logPath text,
    sequenceId integer,
    message text,
    environmentId text);
INSERT INTO "TrialJobEvent" VALUES(1798189372664,'N2GRp','RUNNING','{"parameter_id": 0, "parameter_source": "algorithm", "parameters": {"x": 0}, "parameter_index": 0}','/workspace/home/nni-experiments/stock/environments/local-env/trials/N2GRp',0,NULL,'local-env');
INSERT INTO "TrialJobEvent" VALUES(1798189372680,'AuVYZ','RUNNING','{"parameter_id": 1, "parameter_source": "algorithm", "parameters": {"x": 1}, "parameter_index": 0}','/workspace/home/nni-experiments/stock/environments/local-env/trials/AuVYZ',1,NULL,'local-env');
INSERT INTO "TrialJobEvent" VALUES(1798189376828,'N2GRp','SUCCEEDED',NULL,'/workspace/home/nni-experiments/stock/environments/local-env/trials/N2GRp',0,NULL,'local-env');
INSERT INTO "TrialJobEvent" VALUES(1798189376842,'AuVYZ','SUCCEEDED',NULL,'/workspace/home/nni-experiments/stock/environments/local-env/trials/AuVYZ',1,NULL,'local-env');
INSERT INTO "TrialJobEvent" VALUES(1798189377712,'mjzhh','RUNNING','{"parameter_id": 2, "parameter_source": "algorithm", "parameters": {"x": 2}, "parameter_index": 0}','/workspace/home/nni-experiments/stock/environments/local-env/trials/mjzhh',2,NULL,'local-env');
CREATE INDEX TrialJobEvent_trialJobId on TrialJobEvent(trialJobId);
CREATE INDEX TrialJobEvent_event on TrialJobEvent(event);
CREATE INDEX MetricData_trialJobId on MetricData(trialJobId);
CREATE INDEX MetricData_type on MetricData(type);
CREATE INDEX ExperimentProfile_id on ExperimentProfile(id);
COMMIT;
