// NNI's writes race each other, cost one disk sync each, and fail when a reader holds the file for
// a second. Here they keep their order, share transactions and wait for readers.
'use strict';

const { promisify } = require('node:util');
const { nni, wrap } = require('./tools');

const { SqlDB } = nni('core/sqlDatabase');
const BUSY_TIMEOUT_MS = 600_000;
const [BEGIN, COMMIT] = [{ sql: 'begin immediate' }, { sql: 'commit' }];
const PROGRESS_TABLE = `create table if not exists MetricProgress
    (trialJobId text, sequence integer, progress real)`;
const ADD_PROGRESS = 'insert into MetricProgress values (?, ?, ?)';

class Writer {
    queue = [];
    unwritten = []; // after a failure; they go first next time, so what is stored has no gap
    idle = Promise.resolve();

    constructor(db) {
        this.run = promisify(db.run.bind(db));
    }

    // One at a time, so no read can see a row that a crash would take back.
    inTurn(work) {
        const done = this.idle.then(work);
        this.idle = done.catch(() => {});
        return done;
    }

    write(sql, args, done) {
        if (this.queue.push({ sql, args, done }) === 1) {
            this.inTurn(() => this.commit(this.queue.splice(0)));
        }
    }

    // A full disk may end the transaction, after which each further statement would commit alone.
    async commit(writes) {
        let failure = null;
        this.unwritten = this.unwritten.concat(writes);
        try {
            const isGroup = this.unwritten.length > 1; // one statement is a transaction already
            const statements = isGroup ? [BEGIN, ...this.unwritten, COMMIT] : this.unwritten;
            for (const { sql, args } of statements) {
                await this.run(sql, args);
            }
            this.unwritten = [];
        } catch (error) {
            failure = error;
            await this.run('rollback').catch(() => {});
        }
        writes.forEach(({ done }) => done(failure));
    }
}

wrap(SqlDB.prototype, 'init', function (init, ...args) {
    const ready = init(...args);
    if (!this.writer) {
        this.writer = new Writer(this.db);
        this.db.run = this.writer.write.bind(this.writer);
        this.db.configure('busyTimeout', BUSY_TIMEOUT_MS);
        this.db.serialize();
    }
    return ready;
});

for (const name of ['close', 'queryTrialJobEvent', 'queryMetricData']) {
    wrap(SqlDB.prototype, name, function (original, ...args) {
        return this.writer.inTurn(() => original(...args));
    });
}

// The point that replaces them is stored first. So no rowid is used twice, which readers go by.
SqlDB.prototype.dropReplacedPoints = function (id, sequence) {
    const sql = `delete from MetricData where trialJobId = ?1 and type = 'PERIODICAL'
        and sequence >= ?2 and rowid < (select max(rowid) from MetricData where trialJobId = ?1)`;
    return promisify(this.db.run)(sql, [id, sequence]);
};

// In a table of its own, since NNI's MetricData must keep its columns.
SqlDB.prototype.storeProgress = function (id, sequence, share) {
    const run = promisify(this.db.run);
    this.hasProgress ??= run(PROGRESS_TABLE, []);
    return Promise.all([this.hasProgress, run(ADD_PROGRESS, [id, sequence, share])]);
};
