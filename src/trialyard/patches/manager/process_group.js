// Commands in process groups of their own, which end as a whole and never outlive the manager.
'use strict';

const { spawn } = require('node:child_process');
const { setTimeout: delay } = require('node:timers/promises');

const GRACE_MS = 5000;

// Hears of each group's start and end. Its input closes when the manager dies, even by SIGKILL.
const WATCHDOG = `
    while read -r change group; do
        if [ "$change" = + ]; then live[$group]=1; else unset "live[$group]"; fi
    done
    for group in "\${!live[@]}"; do kill -KILL -- "-$group"; done`;

const watchdog = spawn('/bin/bash', ['-c', WATCHDOG, 'trialyard-watchdog'], {
    detached: true,
    stdio: ['pipe', 'ignore', 'ignore'],
});
watchdog.stdin.on('error', () => {});

const sweeps = new Set();

// Resolves when nothing is left of the groups whose leaders have ended.
const leftoversEnded = () => Promise.all(sweeps);

class ProcessGroup {
    constructor(command, { cwd, env, stdout = 'ignore', stderr = 'ignore' }) {
        // The child enlists itself, so there is no moment at which a crash would miss it.
        const guarded = watchdog.stdin.destroyed ? 'ignore' : watchdog.stdin;
        this.leader = spawn('/bin/sh', ['-c', 'echo + $$ >&3; exec "$@" 3>&-', 'sh', ...command], {
            cwd,
            env,
            detached: true,
            stdio: ['ignore', stdout, stderr, guarded],
        });
        // Resolves to the exit code, the signal's name, or the error that prevented the start.
        this.ended = new Promise(resolve => {
            this.leader.on('error', resolve);
            this.leader.on('exit', (code, signal) => {
                resolve(code ?? signal);
                const sweep = this.sweep().then(() => sweeps.delete(sweep));
                sweeps.add(sweep);
            });
        });
    }

    async stop(signal) {
        this.signal(signal);
        const timer = setTimeout(() => this.signal('SIGKILL'), GRACE_MS);
        await this.ended;
        clearTimeout(timer);
    }

    signal(signal) {
        try {
            return !this.swept && process.kill(-this.leader.pid, signal);
        } catch {
            return false; // nobody is left
        }
    }

    async sweep() {
        const deadline = Date.now() + GRACE_MS;
        let anyLeft = this.signal('SIGTERM');
        while (anyLeft && Date.now() < deadline) {
            await delay(50);
            anyLeft = this.signal(0);
        }
        if (anyLeft) {
            this.signal('SIGKILL');
        }
        this.swept = true; // the id may now pass to a stranger
        watchdog.stdin.write(`- ${this.leader.pid}\n`);
    }
}

module.exports = { GRACE_MS, ProcessGroup, leftoversEnded };
