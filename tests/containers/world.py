"""Networks and containers, made of namespaces, that vanish with their test."""

import contextlib
import json
import os
import platform
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

PATIENCE = 120
PYTHON = "/usr/bin/python3" if os.path.exists("/usr/bin/python3") else sys.executable


def no_netlink_filter():
    """What RestrictAddressFamilies= does."""
    socket_call = {"x86_64": 41, "aarch64": 198}[platform.machine()]
    load, jump_if_equal, give = 0x20, 0x15, 0x06
    code = [(load, 0, 0, 0), (jump_if_equal, 0, 3, socket_call), (load, 0, 0, 16),
            (jump_if_equal, 0, 1, 16), (give, 0, 0, 0x50000 | 97), (give, 0, 0, 0x7fff0000)]
    return b"".join(struct.pack("HBBI", *line) for line in code)


class Network:
    """A network namespace."""

    def __init__(self, world):
        self.holder = world.start(["unshare", "--net", "sh", "-c", "echo; exec cat"],
                                  stdin=subprocess.PIPE)
        self.holder.stdout.readline()
        self.enter = ["nsenter", f"--net=/proc/{self.holder.pid}/ns/net"]
        self.run("ip link set lo up")

    def run(self, script):
        subprocess.run([*self.enter, "sh", "-ec", script], check=True)

    def nat(self, hook, *rules, family="ip"):
        text = "\n".join([f"table {family} nat {{ chain {hook} {{",
                          f"type nat hook {hook} priority 0;", *rules, "}\n}\n"])
        subprocess.run([*self.enter, "nft", "-f", "-"], input=text, text=True, check=True)

    def tcp_segments(self):
        table = Path(f"/proc/{self.holder.pid}/net/snmp").read_text().splitlines()
        names, values = (line.split() for line in table if line.startswith("Tcp:"))
        return int(values[names.index("OutSegs")])


class World(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.dir = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="rspreload-")))
        self.dir.chmod(0o755)
        # Copies, which other users can reach.
        self.library = shutil.copy(os.environ["RSTEST_LIBRARY"], self.dir)
        self.peer = shutil.copy(Path(__file__).with_name("peer.py"), self.dir)
        self.shared = self.dir / "shared"
        self.shared.mkdir()
        self.shared.chmod(0o777)
        self.next_user = 60000

    def start(self, command, **streams):
        process = self.enter_context(subprocess.Popen(
            list(map(str, command)), text=True, stdout=subprocess.PIPE, cwd="/", **streams))
        self.callback(process.kill)
        return process

    def router(self):
        router = Network(self)
        router.run("echo 1 >/proc/sys/net/ipv4/ip_forward")
        return router

    def bridge(self, router, subnet, count):
        """Networks at 10.77.SUBNET.2 and up, and fd77:SUBNET::2 and up."""
        router.run(f"ip link add name br{subnet} up type bridge; "
                   f"ip addr add 10.77.{subnet}.1/24 dev br{subnet}")
        networks = [Network(self) for _ in range(count)]
        for host, network in enumerate(networks, 2):
            router.run(f"ip link add name v{subnet}-{host} master br{subnet} up type veth "
                       f"peer name eth0 netns {network.holder.pid}")
            network.run(f"ip addr add 10.77.{subnet}.{host}/24 dev eth0; ip link set eth0 up; "
                        f"ip addr add fd77:{subnet}::{host}/64 dev eth0 nodad; "
                        f"ip route add default via 10.77.{subnet}.1")
        return networks

    def container(self, network, command, directory=None, mount="--bind", netlink=True, **streams):
        """With a host user id, and user and pid namespaces, of its own."""
        self.next_user += 1
        options = [mount, self.shared, self.shared, "--setenv", "LD_PRELOAD", self.library]
        if directory:
            options += ["--setenv", "RS_RENDEZVOUS_DIR", directory]
        with tempfile.TemporaryFile() as program:
            program.write(no_netlink_filter())
            program.seek(0)
            if not netlink:
                options += ["--seccomp", program.fileno()]
            return self.start(
                [*network.enter, "setpriv", f"--reuid={self.next_user}",
                 f"--regid={self.next_user}", "--clear-groups", "bwrap", "--unshare-user",
                 "--unshare-pid", "--unshare-ipc", "--die-with-parent", "--uid", 1000,
                 "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev", *options, *command],
                pass_fds=[program.fileno()], **streams)

    def end(self, role, network, job, **options):
        """A peer.py. A server is listening when this returns."""
        job = {"tag": "only", "port": 7000, "lane": True, **job}
        process = self.container(network, [PYTHON, self.peer, role, json.dumps(job)], **options)
        if role == "server":
            assert process.stdout.readline() == "\n"
        return process


def reports(process):
    output = process.communicate(timeout=PATIENCE)[0]
    assert process.returncode == 0
    return json.loads(output)
