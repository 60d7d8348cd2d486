// Node.js: echo.js serve|FILE ADDRESS PORT. The client checks an echo of FILE.
// With WORKERS=N the server is a cluster, whose primary passes each connection to a worker.
const cluster = require('cluster');
const fs = require('fs');
const net = require('net');

const [job, host, port] = process.argv.slice(2);
if (job === 'serve' && process.env.WORKERS && cluster.isPrimary) {
    for (let i = 0; i < process.env.WORKERS; ++i) cluster.fork();
} else if (job === 'serve') {
    net.createServer({allowHalfOpen: true}, (socket) => socket.pipe(socket)).listen(port, host);
} else {
    const bytes = fs.readFileSync(job);
    const socket = net.connect(port, host);
    let offset = 0;
    process.exitCode = 1;
    fs.createReadStream(job).pipe(socket);
    socket.on('data', (piece) => {
        if (!piece.equals(bytes.subarray(offset, offset += piece.length))) {
            throw new Error(`wrong bytes before offset ${offset}`);
        }
    });
    socket.on('end', () => { process.exitCode = offset === bytes.length ? 0 : 1; });
}
