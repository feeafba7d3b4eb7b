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
INSERT INTO "ExperimentProfile" VALUES('{"experimentName":"stored","experimentType":"hpo","searchSpace":{"x":{"_type":"choice","_value":[1,2,3,4,5]}},"trialCommand":"trialyard-exec -m trialyard.sweep.function_trial @LAB@/home/nni-experiments/mhp5wu4j/function.pickle --metric=score --seed=0","trialCodeDirectory":"@LAB@","trialConcurrency":1,"maxTrialNumber":2,"useAnnotation":false,"debug":false,"logLevel":"info","experimentWorkingDirectory":"@LAB@/home/nni-experiments","tuner":{"className":"trialyard.search.Tuner","codeDirectory":"@LAB@/home/nni-experiments/mhp5wu4j","classArgs":{"optimize_mode":"maximize","seed":0}},"assessor":{"className":"trialyard.search.Assessor","codeDirectory":"@LAB@/home/nni-experiments/mhp5wu4j","classArgs":{"optimize_mode":"maximize"}},"trainingService":{"platform":"local","trialCommand":"trialyard-exec -m trialyard.sweep.function_trial @LAB@/home/nni-experiments/mhp5wu4j/function.pickle --metric=score --seed=0","trialCodeDirectory":"@LAB@","debug":false,"maxTrialNumberPerGpu":1,"reuseMode":false}}','mhp5wu4j',0,1798908045054,NULL,'@LAB@/home/nni-experiments/mhp5wu4j',0,1);
INSERT INTO "ExperimentProfile" VALUES('{"experimentName":"stored","experimentType":"hpo","searchSpace":{"x":{"_type":"choice","_value":[1,2,3,4,5]}},"trialCommand":"trialyard-exec -m trialyard.sweep.function_trial @LAB@/home/nni-experiments/mhp5wu4j/function.pickle --metric=score --seed=0","trialCodeDirectory":"@LAB@","trialConcurrency":1,"maxTrialNumber":2,"useAnnotation":false,"debug":false,"logLevel":"info","experimentWorkingDirectory":"@LAB@/home/nni-experiments","tuner":{"className":"trialyard.search.Tuner","codeDirectory":"@LAB@/home/nni-experiments/mhp5wu4j","classArgs":{"optimize_mode":"maximize","seed":0}},"assessor":{"className":"trialyard.search.Assessor","codeDirectory":"@LAB@/home/nni-experiments/mhp5wu4j","classArgs":{"optimize_mode":"maximize"}},"trainingService":{"platform":"local","trialCommand":"trialyard-exec -m trialyard.sweep.function_trial @LAB@/home/nni-experiments/mhp5wu4j/function.pickle --metric=score --seed=0","trialCodeDirectory":"@LAB@","debug":false,"maxTrialNumberPerGpu":1,"reuseMode":false}}','mhp5wu4j',0,1798908045054,NULL,'@LAB@/home/nni-experiments/mhp5wu4j',0,2);
INSERT INTO "ExperimentProfile" VALUES('{"experimentName":"stored","experimentType":"hpo","searchSpace":{"x":{"_type":"choice","_value":[1,2,3,4,5]}},"trialCommand":"trialyard-exec -m trialyard.sweep.function_trial @LAB@/home/nni-experiments/mhp5wu4j/function.pickle --metric=score --seed=0","trialCodeDirectory":"@LAB@","trialConcurrency":1,"maxTrialNumber":2,"useAnnotation":false,"debug":false,"logLevel":"info","experimentWorkingDirectory":"@LAB@/home/nni-experiments","tuner":{"className":"trialyard.search.Tuner","codeDirectory":"@LAB@/home/nni-experiments/mhp5wu4j","classArgs":{"optimize_mode":"maximize","seed":0}},"assessor":{"className":"trialyard.search.Assessor","codeDirectory":"@LAB@/home/nni-experiments/mhp5wu4j","classArgs":{"optimize_mode":"maximize"}},"trainingService":{"platform":"local","trialCommand":"trialyard-exec -m trialyard.sweep.function_trial @LAB@/home/nni-experiments/mhp5wu4j/function.pickle --metric=score --seed=0","trialCodeDirectory":"@LAB@","debug":false,"maxTrialNumberPerGpu":1,"reuseMode":false}}','mhp5wu4j',1,1798908045054,1798908046299,'@LAB@/home/nni-experiments/mhp5wu4j',2,3);
INSERT INTO "ExperimentProfile" VALUES('{"experimentName":"stored","experimentType":"hpo","searchSpace":{"x":{"_type":"choice","_value":[1,2,3,4,5]}},"trialCommand":"trialyard-exec -m trialyard.sweep.function_trial @LAB@/home/nni-experiments/mhp5wu4j/function.pickle --metric=score --seed=0","trialCodeDirectory":"@LAB@","trialConcurrency":1,"maxTrialNumber":2,"useAnnotation":false,"debug":false,"logLevel":"info","experimentWorkingDirectory":"@LAB@/home/nni-experiments","tuner":{"className":"trialyard.search.Tuner","codeDirectory":"@LAB@/home/nni-experiments/mhp5wu4j","classArgs":{"optimize_mode":"maximize","seed":0}},"assessor":{"className":"trialyard.search.Assessor","codeDirectory":"@LAB@/home/nni-experiments/mhp5wu4j","classArgs":{"optimize_mode":"maximize"}},"trainingService":{"platform":"local","trialCommand":"trialyard-exec -m trialyard.sweep.function_trial @LAB@/home/nni-experiments/mhp5wu4j/function.pickle --metric=score --seed=0","trialCodeDirectory":"@LAB@","debug":false,"maxTrialNumberPerGpu":1,"reuseMode":false}}','mhp5wu4j',1,1798908045054,1798908046299,'@LAB@/home/nni-experiments/mhp5wu4j',2,4);
CREATE TABLE MetricData (timestamp integer, trialJobId text, parameterId text, type text, sequence integer, data text);
INSERT INTO "MetricData" VALUES(1798908046174,'L9DDn','0','PERIODICAL',0,'"{\"score\": 3, \"default\": 3}"');
INSERT INTO "MetricData" VALUES(1798908046179,'L9DDn','0','PERIODICAL',1,'"{\"score\": 6, \"default\": 6}"');
INSERT INTO "MetricData" VALUES(1798908046183,'L9DDn','0','FINAL',0,'"{\"score\": 6, \"default\": 6}"');
INSERT INTO "MetricData" VALUES(1798908046268,'jaD6Y','1','PERIODICAL',0,'"{\"score\": 5, \"default\": 5}"');
INSERT INTO "MetricData" VALUES(1798908046272,'jaD6Y','1','PERIODICAL',1,'"{\"score\": 10, \"default\": 10}"');
INSERT INTO "MetricData" VALUES(1798908046277,'jaD6Y','1','FINAL',0,'"{\"score\": 10, \"default\": 10}"');
CREATE TABLE TrialJobEvent (
    timestamp integer,
    trialJobId text,
    event text,
    data text,
    logPath text,
    sequenceId integer,
    message text,
    environmentId text);
INSERT INTO "TrialJobEvent" VALUES(1798908045490,'L9DDn','WAITING','{"parameter_id": 0, "parameter_source": "algorithm", "parameters": {"x": 3}, "parameter_index": 0}',NULL,0,NULL,NULL);
INSERT INTO "TrialJobEvent" VALUES(1798908045494,'L9DDn','RUNNING',NULL,'@LAB@/home/nni-experiments/mhp5wu4j/environments/local-env/trials/L9DDn',0,NULL,'local-env');
INSERT INTO "TrialJobEvent" VALUES(1798908046204,'L9DDn','SUCCEEDED','{"parameter_index":0,"ending":{"threads":1,"exitCode":0,"attempts":1}}','@LAB@/home/nni-experiments/mhp5wu4j/environments/local-env/trials/L9DDn',0,NULL,'local-env');
INSERT INTO "TrialJobEvent" VALUES(1798908046210,'jaD6Y','WAITING','{"parameter_id": 1, "parameter_source": "algorithm", "parameters": {"x": 5}, "parameter_index": 0}',NULL,1,NULL,NULL);
INSERT INTO "TrialJobEvent" VALUES(1798908046214,'jaD6Y','RUNNING',NULL,'@LAB@/home/nni-experiments/mhp5wu4j/environments/local-env/trials/jaD6Y',1,NULL,'local-env');
INSERT INTO "TrialJobEvent" VALUES(1798908046297,'jaD6Y','SUCCEEDED','{"parameter_index":0,"ending":{"threads":1,"exitCode":0,"attempts":1}}','@LAB@/home/nni-experiments/mhp5wu4j/environments/local-env/trials/jaD6Y',1,NULL,'local-env');
CREATE INDEX TrialJobEvent_trialJobId on TrialJobEvent(trialJobId);
CREATE INDEX TrialJobEvent_event on TrialJobEvent(event);
CREATE INDEX MetricData_trialJobId on MetricData(trialJobId);
CREATE INDEX MetricData_type on MetricData(type);
CREATE INDEX ExperimentProfile_id on ExperimentProfile(id);
COMMIT;
