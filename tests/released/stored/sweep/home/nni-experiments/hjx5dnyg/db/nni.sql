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
INSERT INTO "ExperimentProfile" VALUES('{"experimentName":"stored","experimentType":"hpo","searchSpace":{"arg2":{"_type":"randint","_value":[1,7]}},"trialCommand":"trialyard-exec -m trialyard.sweep.command_trial --metric=acc --seed=0 -- python train.py ''int(1,6)'' ''{trial_dir}''","trialCodeDirectory":"@LAB@","trialConcurrency":1,"maxTrialNumber":30,"useAnnotation":false,"debug":false,"logLevel":"info","experimentWorkingDirectory":"@LAB@/home/nni-experiments","tuner":{"className":"trialyard.search.Tuner","codeDirectory":"@LAB@/home/nni-experiments/hjx5dnyg","classArgs":{"optimize_mode":"maximize","seed":0}},"assessor":{"className":"trialyard.search.Assessor","codeDirectory":"@LAB@/home/nni-experiments/hjx5dnyg","classArgs":{"optimize_mode":"maximize"}},"trainingService":{"platform":"local","trialCommand":"trialyard-exec -m trialyard.sweep.command_trial --metric=acc --seed=0 -- python train.py ''int(1,6)'' ''{trial_dir}''","trialCodeDirectory":"@LAB@","debug":false,"maxTrialNumberPerGpu":1,"reuseMode":false}}','hjx5dnyg',0,1798899689812,NULL,'@LAB@/home/nni-experiments/hjx5dnyg',0,1);
INSERT INTO "ExperimentProfile" VALUES('{"experimentName":"stored","experimentType":"hpo","searchSpace":{"arg2":{"_type":"randint","_value":[1,7]}},"trialCommand":"trialyard-exec -m trialyard.sweep.command_trial --metric=acc --seed=0 -- python train.py ''int(1,6)'' ''{trial_dir}''","trialCodeDirectory":"@LAB@","trialConcurrency":1,"maxTrialNumber":30,"useAnnotation":false,"debug":false,"logLevel":"info","experimentWorkingDirectory":"@LAB@/home/nni-experiments","tuner":{"className":"trialyard.search.Tuner","codeDirectory":"@LAB@/home/nni-experiments/hjx5dnyg","classArgs":{"optimize_mode":"maximize","seed":0}},"assessor":{"className":"trialyard.search.Assessor","codeDirectory":"@LAB@/home/nni-experiments/hjx5dnyg","classArgs":{"optimize_mode":"maximize"}},"trainingService":{"platform":"local","trialCommand":"trialyard-exec -m trialyard.sweep.command_trial --metric=acc --seed=0 -- python train.py ''int(1,6)'' ''{trial_dir}''","trialCodeDirectory":"@LAB@","debug":false,"maxTrialNumberPerGpu":1,"reuseMode":false}}','hjx5dnyg',0,1798899689812,NULL,'@LAB@/home/nni-experiments/hjx5dnyg',0,2);
INSERT INTO "ExperimentProfile" VALUES('{"experimentName":"stored","experimentType":"hpo","searchSpace":{"arg2":{"_type":"randint","_value":[1,7]}},"trialCommand":"trialyard-exec -m trialyard.sweep.command_trial --metric=acc --seed=0 -- python train.py ''int(1,6)'' ''{trial_dir}''","trialCodeDirectory":"@LAB@","trialConcurrency":1,"maxTrialNumber":30,"useAnnotation":false,"debug":false,"logLevel":"info","experimentWorkingDirectory":"@LAB@/home/nni-experiments","tuner":{"className":"trialyard.search.Tuner","codeDirectory":"@LAB@/home/nni-experiments/hjx5dnyg","classArgs":{"optimize_mode":"maximize","seed":0}},"assessor":{"className":"trialyard.search.Assessor","codeDirectory":"@LAB@/home/nni-experiments/hjx5dnyg","classArgs":{"optimize_mode":"maximize"}},"trainingService":{"platform":"local","trialCommand":"trialyard-exec -m trialyard.sweep.command_trial --metric=acc --seed=0 -- python train.py ''int(1,6)'' ''{trial_dir}''","trialCodeDirectory":"@LAB@","debug":false,"maxTrialNumberPerGpu":1,"reuseMode":false}}','hjx5dnyg',10,1798899689812,NULL,'@LAB@/home/nni-experiments/hjx5dnyg',5,3);
INSERT INTO "ExperimentProfile" VALUES('{"experimentName":"stored","experimentType":"hpo","searchSpace":{"arg2":{"_type":"randint","_value":[1,7]}},"trialCommand":"trialyard-exec -m trialyard.sweep.command_trial --metric=acc --seed=0 -- python train.py ''int(1,6)'' ''{trial_dir}''","trialCodeDirectory":"@LAB@","trialConcurrency":1,"maxTrialNumber":30,"useAnnotation":false,"debug":false,"logLevel":"info","experimentWorkingDirectory":"@LAB@/home/nni-experiments","tuner":{"className":"trialyard.search.Tuner","codeDirectory":"@LAB@/home/nni-experiments/hjx5dnyg","classArgs":{"optimize_mode":"maximize","seed":0}},"assessor":{"className":"trialyard.search.Assessor","codeDirectory":"@LAB@/home/nni-experiments/hjx5dnyg","classArgs":{"optimize_mode":"maximize"}},"trainingService":{"platform":"local","trialCommand":"trialyard-exec -m trialyard.sweep.command_trial --metric=acc --seed=0 -- python train.py ''int(1,6)'' ''{trial_dir}''","trialCodeDirectory":"@LAB@","debug":false,"maxTrialNumberPerGpu":1,"reuseMode":false}}','hjx5dnyg',19,1798899689812,1798899709864,'@LAB@/home/nni-experiments/hjx5dnyg',5,4);
CREATE TABLE MetricData (timestamp integer, trialJobId text, parameterId text, type text, sequence integer, data text);
INSERT INTO "MetricData" VALUES(1798899690904,'Tnp2y','0','PERIODICAL',0,'"{\"acc\": 0.2, \"default\": 0.2}"');
INSERT INTO "MetricData" VALUES(1798899690941,'Tnp2y','0','PERIODICAL',1,'"{\"acc\": 0.4, \"default\": 0.4}"');
INSERT INTO "MetricData" VALUES(1798899690966,'Tnp2y','0','FINAL',0,'"{\"acc\": 0.4, \"default\": 0.4}"');
INSERT INTO "MetricData" VALUES(1798899691106,'B0vzr','1','PERIODICAL',0,'"{\"acc\": 0.05, \"default\": 0.05}"');
INSERT INTO "MetricData" VALUES(1798899691122,'B0vzr','1','PERIODICAL',1,'"{\"acc\": 0.1, \"default\": 0.1}"');
INSERT INTO "MetricData" VALUES(1798899691139,'B0vzr','1','FINAL',0,'"{\"acc\": 0.1, \"default\": 0.1}"');
INSERT INTO "MetricData" VALUES(1798899691231,'tfr0r','2','PERIODICAL',0,'"{\"acc\": 0.3, \"default\": 0.3}"');
INSERT INTO "MetricData" VALUES(1798899691257,'tfr0r','2','PERIODICAL',1,'"{\"acc\": 0.6, \"default\": 0.6}"');
INSERT INTO "MetricData" VALUES(1798899691271,'tfr0r','2','FINAL',0,'"{\"acc\": 0.6, \"default\": 0.6}"');
INSERT INTO "MetricData" VALUES(1798899691394,'DlGMK','3','PERIODICAL',0,'"{\"acc\": 0.15, \"default\": 0.15}"');
INSERT INTO "MetricData" VALUES(1798899691410,'DlGMK','3','PERIODICAL',1,'"{\"acc\": 0.3, \"default\": 0.3}"');
INSERT INTO "MetricData" VALUES(1798899691446,'DlGMK','3','FINAL',0,'"{\"acc\": 0.3, \"default\": 0.3}"');
INSERT INTO "MetricData" VALUES(1798899691569,'zjZZE','4','PERIODICAL',0,'"{\"acc\": 0.1, \"default\": 0.1}"');
CREATE TABLE TrialJobEvent (
    timestamp integer,
    trialJobId text,
    event text,
    data text,
    logPath text,
    sequenceId integer,
    message text,
    environmentId text);
INSERT INTO "TrialJobEvent" VALUES(1798899690829,'Tnp2y','WAITING','{"parameter_id": 0, "parameter_source": "algorithm", "parameters": {"arg2": 4}, "parameter_index": 0}',NULL,0,NULL,NULL);
INSERT INTO "TrialJobEvent" VALUES(1798899690833,'Tnp2y','RUNNING',NULL,'@LAB@/home/nni-experiments/hjx5dnyg/environments/local-env/trials/Tnp2y',0,NULL,'local-env');
INSERT INTO "TrialJobEvent" VALUES(1798899691024,'Tnp2y','SUCCEEDED','{"parameter_index":0,"ending":{"threads":2,"exitCode":0,"attempts":1}}','@LAB@/home/nni-experiments/hjx5dnyg/environments/local-env/trials/Tnp2y',0,NULL,'local-env');
INSERT INTO "TrialJobEvent" VALUES(1798899691033,'B0vzr','WAITING','{"parameter_id": 1, "parameter_source": "algorithm", "parameters": {"arg2": 1}, "parameter_index": 0}',NULL,1,NULL,NULL);
INSERT INTO "TrialJobEvent" VALUES(1798899691036,'B0vzr','RUNNING',NULL,'@LAB@/home/nni-experiments/hjx5dnyg/environments/local-env/trials/B0vzr',1,NULL,'local-env');
INSERT INTO "TrialJobEvent" VALUES(1798899691158,'B0vzr','SUCCEEDED','{"parameter_index":0,"ending":{"threads":2,"exitCode":0,"attempts":1}}','@LAB@/home/nni-experiments/hjx5dnyg/environments/local-env/trials/B0vzr',1,NULL,'local-env');
INSERT INTO "TrialJobEvent" VALUES(1798899691166,'tfr0r','WAITING','{"parameter_id": 2, "parameter_source": "algorithm", "parameters": {"arg2": 6}, "parameter_index": 0}',NULL,2,NULL,NULL);
INSERT INTO "TrialJobEvent" VALUES(1798899691167,'tfr0r','RUNNING',NULL,'@LAB@/home/nni-experiments/hjx5dnyg/environments/local-env/trials/tfr0r',2,NULL,'local-env');
INSERT INTO "TrialJobEvent" VALUES(1798899691301,'tfr0r','SUCCEEDED','{"parameter_index":0,"ending":{"threads":2,"exitCode":0,"attempts":1}}','@LAB@/home/nni-experiments/hjx5dnyg/environments/local-env/trials/tfr0r',2,NULL,'local-env');
INSERT INTO "TrialJobEvent" VALUES(1798899691317,'DlGMK','WAITING','{"parameter_id": 3, "parameter_source": "algorithm", "parameters": {"arg2": 3}, "parameter_index": 0}',NULL,3,NULL,NULL);
INSERT INTO "TrialJobEvent" VALUES(1798899691318,'DlGMK','RUNNING',NULL,'@LAB@/home/nni-experiments/hjx5dnyg/environments/local-env/trials/DlGMK',3,NULL,'local-env');
INSERT INTO "TrialJobEvent" VALUES(1798899691484,'DlGMK','SUCCEEDED','{"parameter_index":0,"ending":{"threads":2,"exitCode":0,"attempts":1}}','@LAB@/home/nni-experiments/hjx5dnyg/environments/local-env/trials/DlGMK',3,NULL,'local-env');
INSERT INTO "TrialJobEvent" VALUES(1798899691488,'zjZZE','WAITING','{"parameter_id": 4, "parameter_source": "algorithm", "parameters": {"arg2": 2}, "parameter_index": 0}',NULL,4,NULL,NULL);
INSERT INTO "TrialJobEvent" VALUES(1798899691490,'zjZZE','RUNNING',NULL,'@LAB@/home/nni-experiments/hjx5dnyg/environments/local-env/trials/zjZZE',4,NULL,'local-env');
INSERT INTO "TrialJobEvent" VALUES(1798899691488,'zjZZE','WAITING','{"parameter_index":0,"ending":{"interrupted":true}}','@LAB@/home/nni-experiments/hjx5dnyg/environments/local-env/trials/zjZZE',4,'Interrupted. It runs again when the experiment is resumed.','local-env');
CREATE INDEX TrialJobEvent_trialJobId on TrialJobEvent(trialJobId);
CREATE INDEX TrialJobEvent_event on TrialJobEvent(event);
CREATE INDEX MetricData_trialJobId on MetricData(trialJobId);
CREATE INDEX MetricData_type on MetricData(type);
CREATE INDEX ExperimentProfile_id on ExperimentProfile(id);
COMMIT;
