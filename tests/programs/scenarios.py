"""Real programs at work, with default settings.

A scenario's `serve` starts the server. Its `work` runs the client, checks what came of it, and
returns a lower bound on the bytes that the connections carried.
"""

import json
import os
import pwd
import re
import shutil
import subprocess
from pathlib import Path
from typing import Callable, NamedTuple

from harness import HERE, IS_ROOT, expect, unprivileged, wait_until


class Scenario(NamedTuple):
    serve: Callable
    work: Callable
    must_accelerate: bool = True
    hops: int = 1  # connections that each byte crosses, when all are on one host


def postgres_program(name):
    return max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))


def prepare(directory):
    """Makes what would be slow to make on an emulated host."""
    def run(command):
        subprocess.run(command, shell=True, check=True, cwd=directory, stdout=subprocess.DEVNULL)

    directory.chmod(0o755)
    run("openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=server"
        " -keyout tls.key -out tls.crt 2>&1")
    run("ssh-keygen -qt ed25519 -N '' -f host_key && ssh-keygen -qt ed25519 -N '' -f user_key")
    run(f"javac -J-XX:TieredStopAtLevel=1 -d . '{HERE}/Echo.java'")
    (directory / "database").mkdir()
    if IS_ROOT:
        os.chown(directory / "database", 65534, 65534)
    run(unprivileged(f"{postgres_program('initdb')} -NA trust -U test --no-locale"
                     " --wal-segsize=1 database"))


def figure(pattern, text):
    found = re.search(pattern, text)
    expect(found, f"'{pattern}' in:\n{text}")
    return int(found[1])


def iperf3(port, options):
    def work(host):
        report = json.loads(
            host.run(f"iperf3 -Jc {host.address} -p {port} -t {host.seconds} {options}"))
        sent, received = (report["end"][key]["bytes"] for key in ("sum_sent", "sum_received"))
        # It stops counting when the time is up, with some bytes still on their way.
        expect(sent / 2 < received <= sent, f"about {sent} bytes, not {received}")
        return received

    return Scenario(lambda host: host.serve(f"iperf3 -s -p {port}", port), work)


def sockperf_work(host):
    # It sizes its table of times from --mps and -t, and by default overruns it at 600,000 a second.
    report = host.run(f"sockperf ping-pong --tcp -i {host.address} -p 7010 -m 8192"
                      f" --mps {6_000_000 // host.seconds} -t {host.seconds} --data-integrity")
    expect("data integrity test failed" not in report and "ERROR" not in report, report)
    expect(figure(r"dropped messages = (\d+)", report) == 0, "no dropped message")
    return 2 * 8192 * figure(r"Total Run.*ReceivedMessages=(\d+)", report)


def download(command):
    def work(host):
        host.run(f"{command.format(address=host.address)} | cmp - payload")
        return host.size

    return work


def socat_fork_work(host):
    client = f"socat -b 65536 -t 200 - TCP:{host.address}:7021 <payload | cmp - payload"
    clients = [host.start(client) for _ in range(2)]
    expect([each.wait() for each in clients] == [0, 0], "both echoes to match")
    return 4 * host.size


def redis_work(host):
    cli = f"redis-cli -h {host.address} -p 7030"
    host.run(f"head -c 100000 payload | {cli} -x set kept")
    load = host.start(f"redis-benchmark -h {host.address} -p 7030 -c 2 -d 16384 -r 100 -q"
                      f" -n {host.requests} -t set,get,incr")
    wait_until(lambda: figure(r"(\d+)", host.run(f"{cli} dbsize")) > 100 or load.poll(), "load")
    expect("started" in host.run(f"{cli} bgsave"), "BGSAVE to start")
    expect(load.wait() == 0, "redis-benchmark to succeed")
    wait_until(lambda: "rdb_bgsave_in_progress:0" in host.run(f"{cli} info persistence"), "a save")
    host.run(f"{cli} get kept | head -c 100000 | cmp -n 100000 - payload")
    total = "local n = 0 for _, k in ipairs(redis.call('keys', 'counter:*')) do" \
            " n = n + redis.call('get', k) end return n"
    expect(int(host.run(f'{cli} eval "{total}" 0')) == host.requests, "every INCR to count once")
    info = host.run(f"{cli} info")
    expect("rdb_last_bgsave_status:ok" in info and "rdb_saves:1" in info, "the save to succeed")
    return sum(figure(rf"total_net_{way}_bytes:(\d+)", info) for way in ("input", "output"))


def nginx_serve(host):
    home = host.own_directory("nginx")
    (host.dir / "page").write_bytes(host.payload.open("rb").read(65536))
    temporary = "".join(f"{kind}_temp_path {home}/{kind};"
                        for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    config = host.write("nginx.conf", f"""
        daemon on; worker_processes 2; pid {home}/pid; error_log {host.log};
        {"user nobody nogroup;" if IS_ROOT else ""}
        events {{}}
        http {{
            {temporary} access_log off; sendfile on; tcp_nopush on; keepalive_requests 100000000;
            server {{
                listen 7040; listen 7041 ssl; root {host.dir};
                location = /payload.php {{
                    fastcgi_pass 127.0.0.1:7042; fastcgi_param REQUEST_METHOD GET;
                    fastcgi_param SCRIPT_FILENAME {host.dir}/payload.php;
                }}
                ssl_certificate {host.prepared}/tls.crt;
                ssl_certificate_key {host.prepared}/tls.key;
            }}
        }}""")
    host.serve(f"nginx -e stderr -c {config}", 7041)
    wait_until(lambda: (home / "pid").exists() and (home / "pid").read_text(), "nginx's pid")
    host.cleanup.callback(lambda: wait_until(lambda: not (home / "pid").exists(), "nginx to end"))
    host.cleanup.callback(os.kill, int((home / "pid").read_text()), 15)


def wrk_work(host):
    script = host.write("check.lua", f"""
        local page = io.open("{host.payload}"):read(65536)
        function response(status, headers, body)
            if status ~= 200 or body ~= page then os.exit(3) end
        end""")
    report = host.run(f"wrk -t 1 -c 2 -d {host.seconds} --timeout 100 -s {script}"
                      f" http://{host.address}:7040/page")
    expect("Socket errors" not in report, report)
    return 65536 * figure(r"(\d+) requests in", report)


def php_serve(host):
    """Behind nginx. PHP loads its extensions with RTLD_DEEPBIND."""
    host.write("payload.php", f"<?php readfile('{host.payload}');")
    config = host.write("php-fpm.conf", "\n".join([
        "[global]", "error_log = /dev/stderr", "[www]", "listen = 127.0.0.1:7042", "pm = static",
        "pm.max_children = 1", "user = nobody\ngroup = nogroup" if IS_ROOT else ""]))
    host.serve(f"{max(Path('/usr/sbin').glob('php-fpm*'))} -F -y {config}", 7042)
    nginx_serve(host)


def postgres_serve(host):
    home = host.own_directory("postgres")
    host.run(f"cp -r {host.prepared}/database/. {home} && chown -R --reference={home} {home}"
             f" && echo 'host all all samenet trust' >>{home}/pg_hba.conf")
    host.serve(unprivileged(f"{postgres_program('postgres')} -D {home} -p 7050 -h {host.address}"
                            " -k '' -F -c shared_buffers=16MB"), 7050)
    wait_until(lambda: "ready" in (home / "postmaster.pid").read_text(), "PostgreSQL to be ready")
    host.cleanup.callback(wait_until, lambda: not (home / "postmaster.pid").exists(), "its end")
    host.cleanup.callback(os.kill, int((home / "postmaster.pid").read_text().split()[0]), 3)


def postgres_work(host):
    target = f"-h {host.address} -p 7050 -U test postgres"
    psql, pgbench = postgres_program("psql"), postgres_program("pgbench")
    host.run(f"{pgbench} -i -I dtp {target}")
    host.run(f"{psql} {target} -c 'insert into pgbench_branches values (1, 0);"
             " insert into pgbench_tellers select generate_series(1, 10), 1, 0;"
             " insert into pgbench_accounts select generate_series(1, 10000), 1, 0'")
    script = host.write("transfer.sql", r"""
        \set aid random(1, 10000)
        \set delta random(-5000, 5000)
        begin;
        update pgbench_accounts set abalance = abalance + :delta where aid = :aid;
        select repeat('x', 30000);
        insert into pgbench_history (aid, delta) values (:aid, :delta);
        end;""")
    each = host.requests // 4
    host.run(f"{pgbench} -n -c 2 -t {each} -f {script} {target}")
    books = host.run(f"{psql} {target} -Atc 'select count(*), sum(delta) ="
                     " (select sum(abalance) from pgbench_accounts) from pgbench_history'")
    expect(books.strip() == f"{2 * each}|t", f"the books to balance, not {books}")
    return 2 * each * 30000


def own_program(command, port):
    """One of the programs beside this file: it serves, or checks an echo of the payload."""
    def serve(host):
        host.serve(f"{command.format(prepared=host.prepared)} serve {host.address} {port}", port)

    def work(host):
        host.run(f"{command.format(prepared=host.prepared)} payload {host.address} {port}")
        return 2 * host.size

    return Scenario(serve, work)


def memcached_work(host):
    host.run(f"/usr/bin/python3 '{HERE}/memcached_client.py' payload {host.address} 7060")
    return 2 * host.size


def haproxy(port, option):
    def serve(host):
        host.serve(f"socat -U -b 65536 TCP-LISTEN:{port + 1},bind=127.0.0.1 FILE:payload", port + 1)
        # RDMA needs files that a chroot lacks.
        chroots = IS_ROOT and host.address == "127.0.0.1"
        config = host.write("haproxy.cfg", f"""
            global
                maxconn 100
                {"uid 65534" if IS_ROOT else ""}
                {f"chroot {host.dir}" if chroots else ""}
            listen relay
                bind {host.address}:{port}
                {option}
                timeout connect 200s
                timeout client 200s
                timeout server 200s
                server only 127.0.0.1:{port + 1}\n""")
        host.serve(f"haproxy -db -f {config}", port)

    return Scenario(serve, download(f"nc -d {{address}} {port}"), hops=2)


def sshd_serve(host):
    if IS_ROOT:
        Path("/run/sshd").mkdir(exist_ok=True)  # /run is this test's own
    host.serve(f"{shutil.which('sshd')} -De -f /dev/null -p 7080 -h {host.prepared}/host_key"
               f" -o AuthorizedKeysFile={host.prepared}/user_key.pub -o StrictModes=no"
               f" -o PidFile=none -o 'Subsystem=sftp internal-sftp -d {host.dir}'", 7080)


def scp_work(host):
    user = pwd.getpwuid(os.geteuid()).pw_name
    host.run(f"scp -F /dev/null -P 7080 -i {host.prepared}/user_key -o BatchMode=yes"
             " -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o IdentityAgent=none"
             f" {user}@{host.address}:payload copy && cmp copy payload && rm copy")
    return host.size


def rsync_serve(host):
    config = host.write("rsyncd.conf", f"[files]\npath = {host.dir}\nuse chroot = {IS_ROOT}\n")
    host.serve(f"rsync --daemon --no-detach --port 7090 --config {config} --log-file log", 7090)


def rsync_work(host):
    host.run(f"rsync rsync://{host.address}:7090/files/payload copy && cmp copy payload && rm copy")
    return host.size


JAVA = "java -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -cp {prepared}"
GIT = "git -c core.compression=0 -c user.name=test -c user.email=test@localhost"


def git_serve(host):
    host.run(f"{GIT} init -q origin && cd origin && head -c {host.size // 4} ../payload >file"
             f" && {GIT} config core.compression 0 && {GIT} add file && {GIT} commit -qm file")
    host.serve(f"git daemon --port=7100 --export-all --base-path={host.dir}", 7100)


def git_work(host):
    host.run(f"{GIT} clone -q git://{host.address}:7100/origin clone"
             f" && head -c {host.size // 4} payload | cmp - clone/file && rm -r clone")
    return host.size // 4


def command(line, port):
    return lambda host: host.serve(line.format(address=host.address), port)


SCENARIOS = {
    "iperf3": iperf3(7000, ""),
    "iperf3-reverse": iperf3(7001, "-R"),
    "iperf3-parallel": iperf3(7002, "-P 4"),
    "sockperf": Scenario(command("sockperf server --tcp -i {address} -p 7010", 7010),
                         sockperf_work),
    "socat": Scenario(command("socat -U -b 65536 TCP-LISTEN:7020 FILE:payload", 7020),
                      download("socat -u -b 65536 TCP:{address}:7020 -")),
    "socat-fork": Scenario(command("socat -b 65536 -t 200 TCP-LISTEN:7021,fork EXEC:cat", 7021),
                           socat_fork_work),
    "nc": Scenario(command("nc -Nl 7022 <payload", 7022), download("nc -d {address} 7022")),
    "redis": Scenario(command("redis-server --port 7030 --protected-mode no --save ''", 7030),
                      redis_work),
    "memcached": Scenario(command("memcached -u nobody -l {address} -p 7060 -t 2", 7060),
                          memcached_work),
    "nginx-curl": Scenario(nginx_serve,
                           download("curl -sSf --noproxy '*' http://{address}:7040/payload")),
    "nginx-tls": Scenario(nginx_serve,
                          download("curl -sSfk --noproxy '*' https://{address}:7041/payload")),
    "nginx-wrk": Scenario(nginx_serve, wrk_work),
    "php-fpm": Scenario(php_serve, hops=2,
                        work=download("curl -sSf --noproxy '*' http://{address}:7040/payload.php")),
    "postgresql": Scenario(postgres_serve, postgres_work),
    "node": own_program(f"node '{HERE}/echo.js'", 7070),
    "node-cluster": own_program(f"WORKERS=2 node '{HERE}/echo.js'", 7077),
    "asyncio": own_program(f"/usr/bin/python3 '{HERE}/echo.py'", 7071),
    "java": own_program(f"{JAVA} Echo", 7072),
    "java-subprocess": own_program(f"{JAVA} -Dchild=cat Echo", 7078),
    "haproxy": haproxy(7073, ""),
    "haproxy-splice": haproxy(7075, "option splice-response"),
    "scp": Scenario(sshd_serve, scp_work, must_accelerate=False),
    "rsync": Scenario(rsync_serve, rsync_work, must_accelerate=False),
    "git": Scenario(git_serve, git_work, must_accelerate=False),
}
