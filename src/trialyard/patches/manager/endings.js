// How a trial's run ended: as the data that results/ending.py reads, and in words.
'use strict';

const os = require('node:os');
const launcher = require('./launcher');
const { isDiverged } = require('./metrics');

const NEVER_ASKED =
    'The script never called nni.get_next_parameter(), so it did not use its parameters. ' +
    'Add that call and nni.report_final_result(), or tune it unedited with `trialyard sweep`.';

// `outcome` is an exit code, a signal's name, or the error that prevented the start.
function endingOf(outcome) {
    if (typeof outcome === 'string') {
        return { signal: outcome };
    }
    if (typeof outcome !== 'number') {
        return launcher.ioErrors.includes(outcome?.code) ? { cause: outcome.code } : {};
    }
    // A shell reports a command that a signal ended as 128 plus the signal's number.
    const viaShell = Object.entries(os.constants.signals).find(([, n]) => n === outcome - 128);
    return { exitCode: outcome, signal: viaShell?.[0] };
}

function describeExit(outcome) {
    if (outcome instanceof Error) {
        return `Could not start: ${outcome.message}`;
    }
    const { exitCode, signal } = endingOf(outcome);
    if (signal === undefined) {
        return outcome === null ? 'Killed by a signal' : `Exit code ${exitCode}`;
    }
    const hint = signal === 'SIGKILL' ? ', perhaps for lack of memory' : '';
    return `${exitCode ? `Exit code ${exitCode}: killed` : 'Killed'} by ${signal}${hint}`;
}

function wasKilled({ status, ending }) {
    return status === 'FAILED' && launcher.outsideSignals.includes(ending?.signal);
}

// Whether the run failed for a reason outside its parameters.
function wasLost(detail) {
    return wasKilled(detail) || (detail.status === 'FAILED' && Boolean(detail.ending?.cause));
}

// The status and the message of a trial that has ended for good.
function verdictOn(trial, needsParameters) {
    const { detail, reports, stoppedAs, attempts } = trial;
    const wasStopped = stoppedAs && !['SUCCEEDED', 'FAILED'].includes(detail.status);
    const isComplete = wasKilled(detail) && reports.final !== undefined;
    const status = isComplete ? 'SUCCEEDED' : wasStopped ? stoppedAs : detail.status;
    if (status === 'SUCCEEDED' && needsParameters && detail.hasAsked === false) {
        return { status: 'FAILED', message: NEVER_ASKED };
    }
    if (isComplete) {
        return { status, message: 'Killed after it had reported its final result.' };
    }
    if (status === 'FAILED') {
        const count = attempts > 1 ? ` Gave up after ${attempts} attempts.` : '';
        return { status, message: (detail.exit ?? detail.message)?.replace(/$/m, count) };
    }
    return { status, message: notesOn(trial), wasStopped };
}

function notesOn({ detail, reports, stopReason }) {
    const notes = [
        reports.last !== undefined &&
            isDiverged(reports.last) &&
            'Diverged: the score is not finite.',
    ];
    if (detail.status !== 'SUCCEEDED') {
        notes.push(stopReason);
    } else if (reports.final === undefined) {
        notes.push('Warning: no final result; call nni.report_final_result().', detail.exit);
    }
    return notes.filter(Boolean).join(' ') || detail.message;
}

module.exports = { NEVER_ASKED, describeExit, endingOf, verdictOn, wasLost };
