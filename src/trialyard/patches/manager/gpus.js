// NNI's scheduler hands out GPUs that CUDA_VISIBLE_DEVICES hides, under NVML's numbers. It divides
// trialGpuNumber by maxTrialNumberPerGpu, refuses a trial all of the GPUs, takes its own trials for
// other programs, and starts Python for each look at a GPU. This one replaces it for local trials.
'use strict';

const { spawn } = require('node:child_process');
const readline = require('node:readline');
const { nni, wrap } = require('./tools');

// One process of trialyard/gpus.py, which ends when its input closes.
class Monitor {
    constructor(indices) {
        const args = ['-m', 'trialyard.gpus', JSON.stringify(indices ?? null)];
        this.process = spawn(global.nni.args.pythonInterpreter, args, {
            stdio: ['pipe', 'pipe', 'inherit'],
        });
        this.process.stdin.on('error', () => {}); // `read` reports its end
        this.lines = readline.createInterface(this.process.stdout)[Symbol.asyncIterator]();
    }

    // The GPUs that trials may use, as they are now: a list of `selector` and `active`.
    async read() {
        this.process.stdin.write('\n');
        const { value, done } = await this.lines.next();
        if (done) {
            throw new Error('the process that watches the GPUs has ended; see nnictl_stderr.log');
        }
        return JSON.parse(value);
    }
}

class GpuScheduler {
    held = new Map(); // each running trial's selectors

    constructor(config) {
        this.config = config;
    }

    async start() {
        const { trialGpuNumber, gpuIndices } = this.config;
        if (!(trialGpuNumber ?? gpuIndices)) {
            return;
        }
        this.monitor = new Monitor(gpuIndices);
        const { length } = await this.monitor.read();
        if (length < trialGpuNumber) {
            throw new Error(
                `trialGpuNumber is ${trialGpuNumber}, but CUDA_VISIBLE_DEVICES and gpuIndices ` +
                    `leave ${length} of this machine's GPUs`
            );
        }
    }

    async shutdown() {
        this.monitor?.process.stdin.end();
    }

    // The variables that give a trial its GPUs, or null if it has to wait.
    async schedule(trial) {
        const { trialGpuNumber: count, maxTrialNumberPerGpu, useActiveGpu } = this.config;
        if (!this.monitor) {
            return count === 0 ? { CUDA_VISIBLE_DEVICES: '' } : {};
        }
        let gpus = await this.monitor.read();
        if (count) {
            const held = [...this.held.values()].flat();
            gpus = gpus
                .map(gpu => ({ ...gpu, trials: held.filter(one => one === gpu.selector).length }))
                .filter(gpu => gpu.trials < (maxTrialNumberPerGpu ?? 1))
                // In a container NVML's process ids are not ours, so go by where our trials run.
                .filter(gpu => useActiveGpu || !gpu.active || gpu.trials > 0)
                .sort((a, b) => a.trials - b.trials || a.active - b.active)
                .slice(0, count);
            if (gpus.length < count) {
                return null;
            }
        }
        const selectors = gpus.map(gpu => gpu.selector);
        this.held.set(trial, selectors);
        return { CUDA_VISIBLE_DEVICES: selectors.join(','), CUDA_DEVICE_ORDER: 'PCI_BUS_ID' };
    }

    async release(trial) {
        this.held.delete(trial);
    }
}

const service = nni('training_service/local_v3/local').LocalTrainingServiceV3.prototype;

wrap(service, 'start', function (start) {
    this.trialKeeper.scheduler = new GpuScheduler(this.config);
    return start();
});

// A trial that cannot start never ends, and so would keep its GPUs.
wrap(nni('common/trial_keeper/keeper').TrialKeeper.prototype, 'createTrial', function (create, job) {
    return create(job).catch(error => {
        this.scheduler.release(job.id);
        throw error;
    });
});
