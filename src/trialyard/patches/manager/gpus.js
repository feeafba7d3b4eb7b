// NNI's scheduler refuses a trial that asks for all of the machine's GPUs (`>=` for `>`), and
// throws when every GPU is ruled out. Now the first runs and the second waits.
'use strict';

const { nni, wrap } = require('./tools');

const { TaskScheduler } = nni('common/trial_keeper/task_scheduler/scheduler');

wrap(
    TaskScheduler.prototype,
    'schedule',
    async function (schedule, experiment, trial, count, rules) {
        if (this.sortGpus(rules ?? {}).length === 0) {
            await this.update();
            return null;
        }
        // The scheduler rounds the request again after its faulty comparison.
        return schedule(
            experiment,
            trial,
            count === this.gpus.length ? count - 1e-9 : count,
            rules
        );
    }
);
