"""Scenarios whose programs are too large for CI. They are for one host.

From Debian: apache2-bin erlang-base mariadb-client-core mariadb-server-core python3-grpcio
    python3-pika rabbitmq-server
From conda-forge, with its bin in $CONDA_PREFIX/bin: nodejs=24 pytorch-cpu
"""

import os

from harness import HERE, IS_ROOT, expect, unprivileged
from scenarios import Scenario, own_program

CONDA = f"{os.environ.get('CONDA_PREFIX', '/opt/conda')}/bin"
PAGE = 16384
MARIADB = "mariadb --no-defaults -P 7120 -N"
ROWS, ROW = 4096, 30000


def apache_serve(host):
    home = host.own_directory("apache")
    (host.dir / "page").write_bytes(host.payload.open("rb").read(PAGE))
    modules = "/usr/lib/apache2/modules"
    config = host.write("apache.conf", f"""
        LoadModule mpm_event_module {modules}/mod_mpm_event.so
        LoadModule authz_core_module {modules}/mod_authz_core.so
        ServerName server
        Listen 7110
        {"User nobody" if IS_ROOT else ""}
        {"Group nogroup" if IS_ROOT else ""}
        DefaultRuntimeDir {home}
        PidFile {home}/pid
        ErrorLog {host.log}
        DocumentRoot {host.dir}\n""")
    host.serve(f"apache2 -DFOREGROUND -f {config}", 7110)


def apache_work(host):
    """It closes each connection after 100 requests."""
    script = host.write("check.lua", f"""
        local page = io.open("{host.dir}/page"):read("*a")
        function response(status, headers, body)
            if status ~= 200 or body ~= page then os.exit(3) end
        end""")
    report = host.run(f"wrk -t 1 -c 4 -d {2 * host.seconds} --timeout 100 -s {script}"
                      f" http://{host.address}:7110/page")
    expect("Socket errors" not in report, report)
    return PAGE * int(report.split(" requests in")[0].split()[-1])


def mariadb_serve(host):
    home = host.own_directory("mariadb")
    host.serve(unprivileged(f"mariadbd --no-defaults --datadir={home} --socket={home}/socket"
                            f" --port=7120 --bind-address={host.address} --skip-grant-tables"),
               7120)


def mariadb_load(host):
    """The server is the slower end and stalls, so TCP holds much of the backlog."""
    rows = (f"{i}\t{f'{i:06}' * (ROW // 6)}\n" for i in range(ROWS))
    host.write("rows", "".join(rows))
    host.run(f"{MARIADB} -h {host.address} --local-infile -e 'create database d; use d;"
             " create table t (id int primary key, body text) engine InnoDB;"
             ' load data local infile "rows" into table t\'')
    return ROWS * ROW


def mariadb_serve_rows(host):
    mariadb_serve(host)
    mariadb_load(host)


def mariadb_work(host):
    host.run(f"seq -f 'select * from t where id = %g;' 0 {ROWS - 1}"
             f" | {MARIADB} -h {host.address} d | cmp - rows")
    return ROWS * ROW


def gloo_work(host):
    ranks = [host.start(f"GLOO_SOCKET_IFNAME=lo {CONDA}/python3 '{HERE}/all_reduce.py'"
                        f" {rank} {host.address} 7130 {host.size}") for rank in range(2)]
    expect([each.wait() for each in ranks] == [0, 0], "both ranks to get the right sums")
    return 2 * host.size


def rabbitmq_serve(host):
    home = host.own_directory("rabbitmq")
    host.serve(unprivileged(
        f"env HOME={home} RABBITMQ_MNESIA_BASE={home} RABBITMQ_LOG_BASE={home}"
        f" RABBITMQ_NODENAME=test@localhost RABBITMQ_NODE_PORT=7150"
        f" RABBITMQ_ENABLED_PLUGINS_FILE={home}/plugins"
        " /usr/lib/rabbitmq/bin/rabbitmq-server"), 7150)


def rabbitmq_work(host):
    host.run(f"/usr/bin/python3 '{HERE}/rabbitmq_client.py' payload {host.address} 7150")
    return 2 * host.size


LARGE = {
    "node24": own_program(f"{CONDA}/node '{HERE}/echo.js'", 7140),
    "node24-cluster": own_program(f"WORKERS=2 {CONDA}/node '{HERE}/echo.js'", 7141),
    "gloo": Scenario(lambda host: None, gloo_work),
    "mariadb": Scenario(mariadb_serve_rows, mariadb_work),
    "mariadb-load": Scenario(mariadb_serve, mariadb_load, must_accelerate=False),
    "grpc": own_program(f"/usr/bin/python3 '{HERE}/echo_grpc.py'", 7142),
    "erlang": own_program(f"escript '{HERE}/echo.escript'", 7143),
    "rabbitmq": Scenario(rabbitmq_serve, rabbitmq_work),
    "apache": Scenario(apache_serve, apache_work),
}
