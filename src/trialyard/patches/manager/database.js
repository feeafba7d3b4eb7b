// NNI's writes race each other, cost one disk sync each, and fail when a reader holds the file for
// a second. Here they keep their order, share transactions and wait for readers.
'use strict';

const { nni, wrap } = require('./tools');

const { SqlDB } = nni('core/sqlDatabase');
const BUSY_TIMEOUT_MS = 600_000;

class Writer {
    queue = [];
    idle = Promise.resolve();

    constructor(db) {
        this.run = db.run.bind(db);
    }

    write(sql, args, done) {
        if (this.queue.push({ sql, args, done }) === 1) {
            this.idle = this.idle.then(() => this.commit(this.queue.splice(0)));
        }
    }

    // Queued in one go, so no read can see a row that a crash would take back.
    async commit(writes) {
        const statements = [{ sql: 'begin immediate' }, ...writes, { sql: 'commit' }];
        const errors = await Promise.all(
            statements.map(({ sql, args }) => new Promise(done => this.run(sql, args ?? [], done)))
        );
        const error = errors.find(Boolean) ?? null;
        writes.forEach(({ done }) => done(error));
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
    wrap(SqlDB.prototype, name, async function (original, ...args) {
        await this.writer.idle;
        return original(...args);
    });
}
