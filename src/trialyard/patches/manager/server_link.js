// A connection to a warm server or to Ray's relay. launch/wire.py describes the messages.
'use strict';

const net = require('node:net');

const HEADER_BYTES = 4;

class ServerLink {
    unread = Buffer.alloc(0);
    isClosed = false;
    onNews = () => {};

    constructor(path) {
        this.socket = net.connect(path);
        this.socket.on('error', () => {}); // it closes too
        this.socket.on('data', data => {
            this.unread = Buffer.concat([this.unread, data]);
            this.onNews();
        });
        this.socket.on('close', () => {
            this.isClosed = true;
            this.onNews();
        });
    }

    send(message) {
        const body = Buffer.from(JSON.stringify(message));
        const header = Buffer.alloc(HEADER_BYTES);
        header.writeUInt32BE(body.length);
        this.socket.write(Buffer.concat([header, body]));
    }

    sendByte(number) {
        this.socket.write(Buffer.of(number));
    }

    // Resolves to nothing if the connection closes first.
    async receive() {
        for (;;) {
            const hasHeader = this.unread.length >= HEADER_BYTES;
            const end = HEADER_BYTES + (hasHeader ? this.unread.readUInt32BE() : 0);
            if (this.unread.length >= end) {
                const body = this.unread.toString('utf8', HEADER_BYTES, end);
                this.unread = this.unread.subarray(end);
                return JSON.parse(body);
            }
            if (this.isClosed) {
                return undefined;
            }
            await new Promise(resolve => (this.onNews = resolve));
        }
    }

    close() {
        this.socket.destroy();
    }
}

module.exports = { ServerLink };
