// One run of a trial's command. The manager does a plain `trialyard-exec`'s work itself, since a
// shell and a Python cost more than a short trial. Any other command, and any trouble, gets a shell.
'use strict';

const { execFile } = require('node:child_process');
const fs = require('node:fs');
const { signals } = require('node:os').constants;
const path = require('node:path');
const launcher = require('./launcher');
const { GRACE_MS, ProcessGroup } = require('./process_group');
const { ServerLink } = require('./server_link');

const READY = 0;
// A program with words that a shell reads alike for every trial: no variable, glob or second command.
const PLAIN = /^\s*([\w./-]+)((?: (?:[\w@%+=:,./ -]|'[^']*'|"[^"$`\\]*")*)?)\n*$/;

const servers = new Map(); // by the number of threads, which changes with the concurrency

function searchEnvironment(concurrency) {
    return {
        // At torch's default every trial takes every core, and they spin against each other.
        OMP_NUM_THREADS: String(Math.max(1, Math.floor(launcher.cores / concurrency))),
        TRIALYARD_MANAGER_PID: String(process.pid),
    };
}

// So that the trials' libraries load while the manager and the tuner do.
function startServerAhead() {
    if (launcher.localTrials) {
        const { command, cwd, concurrency } = launcher.localTrials;
        locateServer(command, { cwd, env: { ...searchEnvironment(concurrency), ...process.env } });
    }
}

// Resolves to what launch/locate.py says, or to nothing if the command needs a shell.
function locateServer(command, { cwd, env }) {
    const key = JSON.stringify([command, cwd, env.OMP_NUM_THREADS]);
    if (!servers.has(key)) {
        servers.set(key, askForServer(command, cwd, env));
    }
    return servers.get(key);
}

async function askForServer(command, cwd, env) {
    const { python, folder } = launcher;
    const [, program, words] = command.match(PLAIN) ?? [];
    if (!['trialyard-exec', path.join(path.dirname(python), 'trialyard-exec')].includes(program)) {
        return undefined;
    }
    const script = `exec "$0" -P -m trialyard.launch.locate "$1" ${words}`;
    try {
        const answer = await new Promise((resolve, reject) =>
            execFile('/bin/bash', ['-c', script, python, folder], { cwd, env }, (error, output) =>
                error ? reject(error) : resolve(output)
            )
        );
        return { ...JSON.parse(answer), askedWith: env, idle: [] };
    } catch {
        return undefined; // `trialyard-exec` will say why
    }
}

// The shell and `trialyard-exec` add to the environment that they are given.
function requestFor(server, { env, logs }) {
    const own = Object.entries(env).filter(([name, value]) => server.askedWith[name] !== value);
    const environment = { ...server.request.environment, ...Object.fromEntries(own) };
    return { ...server.request, environment, logs };
}

class TrialRun {
    constructor(command, options) {
        // Resolves to the exit code, the signal's name, or the error that prevented the start.
        this.ended = this.run(command, options).catch(error => error);
    }

    async run(command, options) {
        const server = await locateServer(command, options);
        const isAccepted = server && (await this.offer(server, requestFor(server, options)));
        if (this.stoppedBy) {
            return this.stoppedBy;
        }
        return isAccepted ? this.runOn(server, options.logs[1]) : this.runInShell(command, options);
    }

    // An idle supervisor hangs up if its server has changed since. Nothing has run by then.
    async offer(server, request) {
        while (!this.stoppedBy) {
            const isLastTry = server.idle.length === 0;
            this.link = server.idle.pop() ?? new ServerLink(server.path);
            this.link.send(request);
            const answer = await this.link.receive();
            if (answer && !answer.cold) {
                return true;
            }
            this.link.close();
            if (isLastTry) {
                break;
            }
        }
        return false;
    }

    async runOn(server, stderr) {
        this.hasStarted = true;
        this.link.sendByte(READY);
        const end = await this.link.receive();
        const { link } = this;
        this.link = undefined;
        // A signal that came too late would be taken for the start of the next request.
        if (end?.reusable && !this.stoppedBy) {
            server.idle.push(link);
        } else {
            link.close();
        }
        if (end) {
            const signal = Object.keys(signals).find(name => signals[name] === -end.exit);
            return signal ?? (end.exit < 0 ? 128 - end.exit : end.exit);
        }
        if (server.ifLost && !this.stoppedBy) {
            fs.appendFileSync(stderr, `error: ${server.ifLost}\n`);
            return 1;
        }
        return 'SIGKILL'; // a trial dies with its supervisor
    }

    runInShell(command, { cwd, env, logs }) {
        const [stdout, stderr] = logs.map(log => fs.openSync(log, 'a'));
        try {
            this.group = new ProcessGroup(['/bin/bash', '-c', command], { cwd, env, stdout, stderr });
            return this.group.ended;
        } finally {
            fs.closeSync(stdout);
            fs.closeSync(stderr);
        }
    }

    async stop(signal) {
        if (this.group) {
            return this.group.stop(signal);
        }
        this.stoppedBy = signal;
        if (this.hasStarted) {
            this.link?.sendByte(signals[signal]);
        } else {
            this.link?.close();
        }
        const timer = setTimeout(() => this.link?.close(), GRACE_MS); // which kills the trial
        await this.ended;
        return clearTimeout(timer);
    }
}

module.exports = { TrialRun, searchEnvironment, startServerAhead };
