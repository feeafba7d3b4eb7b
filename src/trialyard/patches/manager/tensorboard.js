// NNI's TensorBoard button passes trial ids to a shell unchecked, serves on every interface, needs
// `tensorboard` on PATH, and leaves it running after a crash.
'use strict';

const fs = require('node:fs');
const path = require('node:path');
const { setTimeout: delay } = require('node:timers/promises');
const { ProcessGroup } = require('./process_group');
const { nni, replace } = require('./tools');

const { NNITensorboardManager, TensorboardTaskDetail } = nni('extensions/nniTensorboardManager');
const { getFreePort, isPortOpen, uniqueString } = nni('common/utils');

// It holds up every start to learn a version that is no longer needed.
replace(NNITensorboardManager.prototype, 'setTensorboardVersion', () => {});

replace(NNITensorboardManager.prototype, 'startTensorboardTask', async function ({ trials }) {
    const ids = [...new Set(String(trials).split(','))];
    const known = new Map(
        (await this.nniManager.listTrialJobs()).map(job => [job.trialJobId, job])
    );
    if (!ids.every(id => known.has(id))) {
        throw new Error('Select trials of this experiment to show in TensorBoard.');
    }

    // One folder of links, since --logdir_spec breaks on commas and lacks the projector.
    const task = new TensorboardTaskDetail(uniqueString(5), 'DOWNLOADING_DATA', ids, []);
    const links = path.join(global.nni.paths.experimentRoot, 'tensorboard', task.id);
    fs.mkdirSync(links, { recursive: true });
    for (const id of ids) {
        await this.nniManager.fetchTrialOutput(id, 'tensorboard');
        const logs = path.join(await this.nniManager.getTrialOutputLocalPath(id), 'tensorboard');
        fs.mkdirSync(logs, { recursive: true });
        fs.symlinkSync(logs, path.join(links, `${known.get(id).sequenceId}-${id}`));
        task.trialLogDirectoryList.push(logs);
    }

    const port = await getFreePort('127.0.0.1', 6006, 65535);
    const options = [
        `--logdir=${links}`,
        '--host=127.0.0.1',
        `--port=${port}`,
        '--load_fast=false',
    ];
    const command = [global.nni.args.pythonInterpreter, '-m', 'tensorboard.main', ...options];
    const group = new ProcessGroup(command, { stderr: 'inherit' });
    group.ended.then(() => {
        fs.rmSync(links, { recursive: true, force: true });
        task.status = task.status === 'STOPPED' ? 'STOPPED' : 'ERROR';
    });
    Object.assign(task, { pid: group.leader.pid, port: String(port) });
    this.tensorboardTaskMap.set(task.id, task);

    // The UI opens the page on this reply, so the server must be up by then.
    while (task.status === 'DOWNLOADING_DATA') {
        await delay(100);
        if (await isPortOpen('127.0.0.1', port)) {
            task.status = 'RUNNING';
        }
    }
    if (task.status === 'ERROR') {
        throw new Error('TensorBoard did not start; `nnictl log stderr` shows why.');
    }
    return task;
});
