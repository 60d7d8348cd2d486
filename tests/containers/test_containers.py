#!/usr/bin/env python3
"""Shared memory between containers: across user, pid and network namespaces, and through NAT."""

import os
import resource
import socket
import subprocess
import sys
import time
import unittest

from world import PATIENCE, PYTHON, World, reports

SERVER = "10.77.0.2"
SERVICE = "10.77.9.9"


class Case(unittest.TestCase):
    def setUp(self):
        self.world = World()
        self.addCleanup(self.world.close)
        self.router = self.world.router()
        self.server, self.client = self.world.bridge(self.router, 0, 2)
        self.shared = {"directory": self.world.shared}

    def talk(self, client_network, host, job={}, listen="0.0.0.0", **options):
        """What the server and the client say of their connections."""
        server = self.world.end("server", self.server, {**job, "host": listen, "port": 7000},
                                **options)
        client = self.world.end("client", client_network, {**job, "host": host}, **options)
        return reports(server), reports(client)

    def expect_lane(self, ends):
        self.assertEqual({report["path"] for end in ends for report in end}, {"shm"}, ends)
        self.assertEqual({report["by_tcp"] for report in ends[1]}, {0})

    def expect_tcp(self, ends, reason=None):
        self.assertEqual({report["path"] for end in ends for report in end}, {"kernel"}, ends)
        if reason:
            self.assertEqual({report["reason"] for report in ends[1]}, {reason})


class Redis(Case):
    def expect_share(self, client_network, host, port=7000, server_options={}, **options):
        server = self.world.container(
            self.server, ["redis-server", "--port", 7000, "--save", "", "--protected-mode", "no"],
            **options, **server_options)
        while "Ready to accept" not in (line := server.stdout.readline()):
            self.assertTrue(line)
        # A loaded machine makes a search take longer, but not a longer run.
        for requests in (100_000, 1_000_000):
            before = self.server.tcp_segments()
            client = self.world.container(
                client_network, ["redis-benchmark", "-h", host, "-p", port, "-t", "incr",
                                 "-n", requests, "-c", 20, "-q"], **options)
            client.communicate(timeout=PATIENCE)
            self.assertEqual(client.returncode, 0)
            replies = (self.server.tcp_segments() - before) / (1 + (client_network is self.server))
            count = self.world.container(
                client_network,
                ["redis-cli", "-h", host, "-p", port, "getdel", "counter:__rand_int__"])
            self.assertEqual(int(count.communicate(timeout=PATIENCE)[0]), requests)
            if replies < requests / 5:
                return
        self.fail(f"TCP carried {replies} of {requests} replies")

    def test_one_network_namespace(self):
        self.expect_share(self.server, "127.0.0.1")

    def test_a_redirect_to_a_sidecar(self):
        self.server.nat("output", f"ip daddr {SERVICE} tcp dport 80 redirect to :7000")
        self.expect_share(self.server, SERVICE, 80)

    def test_a_server_with_no_netlink(self):
        self.expect_share(self.server, "127.0.0.1", server_options={"netlink": False})

    def test_a_bridge(self):
        self.expect_share(self.client, SERVER, **self.shared)

    def test_a_service_address(self):
        client, = self.world.bridge(self.router, 1, 1)
        self.router.nat("prerouting", f"ip daddr {SERVICE} tcp dport 80 dnat to {SERVER}:7000")
        self.expect_share(client, SERVICE, 80, **self.shared)


class Reach(Case):
    def test_ipv6_across_a_bridge(self):
        self.expect_lane(self.talk(self.client, "fd77::2", listen="::", **self.shared))
        self.assertEqual(os.listdir(self.world.shared), [])

    def test_ipv4_to_an_ipv6_listener_with_no_netlink_at_either_end(self):
        self.expect_lane(self.talk(self.server, "127.0.0.1", listen="::", netlink=False))
        self.expect_lane(self.talk(self.server, "::1", listen="::", netlink=False))
        self.expect_lane(self.talk(self.client, SERVER, listen="::", netlink=False, **self.shared))

    def test_a_redirect_with_and_without_a_directory(self):
        self.server.nat("output", "tcp dport 80 redirect to :7000")
        self.server.nat("output", "tcp dport 80 redirect to :7000", family="ip6")
        self.expect_lane(self.talk(self.server, SERVICE, {"port": 80}, "::", **self.shared))
        self.expect_lane(self.talk(self.server, "127.0.0.1", {"port": 80}))
        self.expect_lane(self.talk(self.server, "fd77::9", {"port": 80}, "::"))

    def test_a_published_port_of_the_hosts_own_address(self):
        self.router.nat("output", f"tcp dport 80 dnat to {SERVER}:7000")
        self.expect_lane(self.talk(self.router, "10.77.0.1", {"port": 80}, **self.shared))

    def test_a_program_gets_the_syn_if_it_asks_and_only_then(self):
        for saves, syns in ((1, [60, 0]), (0, [0, 0])):
            ends = self.talk(self.client, SERVER, {"saves_syn": saves}, **self.shared)
            self.expect_lane(ends)
            self.assertEqual((ends[0][0]["saves"], ends[0][0]["syns"]), (saves, syns))


class Doubt(Case):
    def test_nothing_crosses_without_the_directory(self):
        self.expect_tcp(self.talk(self.client, SERVER, {"seconds": 1}))

    def test_masquerade(self):
        client, = self.world.bridge(self.router, 1, 1)
        self.router.nat("postrouting", "masquerade random")
        self.expect_tcp(self.talk(client, SERVER, {"seconds": 1}, **self.shared))

    def test_two_clients_whose_ports_are_swapped(self):
        for network in (self.client, self.server):
            network.nat("postrouting", "tcp sport 4000 snat to :4001",
                        "tcp sport 4001 snat to :4000")
            job = {"ports": [4000, 4001], "lane": False}
            self.expect_tcp(self.talk(network, SERVER, job, **self.shared))

    def test_no_timestamps(self):
        self.client.run("echo 0 >/proc/sys/net/ipv4/tcp_timestamps")
        self.expect_tcp(self.talk(self.client, SERVER, {"lane": False}, **self.shared),
                        "peer_unproved")

    def twins(self, directories):
        """Two networks with the same addresses, whose clients connect at the same moments."""
        networks = [(self.server, self.client), self.world.bridge(self.world.router(), 0, 2)]
        job = {"host": SERVER, "ports": list(range(4000, 4012)), "seconds": 1.5}
        servers = [self.world.end("server", pair[0], {**job, "tag": f"net{index}"},
                                  directory=directories[index][0])
                   for index, pair in enumerate(networks)]
        job["at"] = time.monotonic() + 0.5
        clients = [self.world.end("client", pair[1], {**job, "tag": f"net{index}"},
                                  directory=directories[index][1])
                   for index, pair in enumerate(networks)]
        return [(reports(server), reports(client)) for server, client in zip(servers, clients)]

    def test_twin_networks_on_one_directory(self):
        for _, client in self.twins([[self.world.shared] * 2] * 2):
            self.assertEqual(len(client), 12)

    def test_a_client_that_can_meet_only_its_twins_server(self):
        for ends in self.twins([[self.world.shared, None], [None, self.world.shared]]):
            self.expect_tcp(ends)


class Directory(Case):
    def expect_blame(self, **options):
        ends = self.talk(self.client, SERVER, {"lane": False, "ports": [4000]},
                         stderr=subprocess.DEVNULL, **options)
        self.expect_tcp(ends, "rendezvous_dir")
        self.assertEqual(ends[0][0]["reason"], "rendezvous_dir")

    def entry(self, port):
        return self.world.shared / f"rs-0000ffff0a4d0003{port:04x}"

    def leave_dead(self, ports):
        for port in ports:
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as dead:
                dead.bind(str(self.entry(port)))

    def test_missing(self):
        self.expect_blame(directory=self.world.dir / "missing")

    def test_read_only(self):
        self.expect_blame(mount="--ro-bind", **self.shared)

    def test_full(self):
        subprocess.run(["mount", "-t", "tmpfs", "-o", "nr_inodes=2,mode=777", "full",
                        self.world.shared], check=True)
        self.world.callback(subprocess.run, ["umount", "-l", self.world.shared], check=True)
        (self.world.shared / "last").touch()
        self.expect_blame(**self.shared)

    def test_litter_with_the_entrys_name_is_blamed_and_kept(self):
        self.entry(4000).write_text("mine")
        self.expect_blame(**self.shared)
        self.assertEqual(self.entry(4000).read_text(), "mine")

    def test_the_dead_are_swept_and_nothing_else(self):
        self.leave_dead(range(4000, 5000))
        for number in range(1000):
            (self.world.shared / f"litter{number}").touch()
        self.entry(1).symlink_to("litter0")
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as live:
            live.bind(str(self.entry(2)))
            self.entry(2).chmod(0o666)
            self.expect_lane(self.talk(self.client, SERVER, {"ports": [4000]}, **self.shared))
        self.assertEqual(len(os.listdir(self.world.shared)), 1002)

    def test_a_search_does_not_walk_a_crowded_directory(self):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        for port in range(5000, 6000):
            live = self.world.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            live.bind(str(self.entry(port)))
            self.entry(port).chmod(0o666)
            self.leave_dead([port + 1000])
        self.expect_lane(self.talk(self.client, SERVER, {"ports": [4000]}, **self.shared))
        # Each dead entry that it met is gone.
        self.assertIn(2000 - len(os.listdir(self.world.shared)), range(1, 200))

    def test_kills_leave_a_bounded_number_and_an_exit_none(self):
        searching_servers = """
import os, socket, sys, time
listener = socket.create_server(("0.0.0.0", 7000))
print(flush=True)
most = 0
for last in [False] * int(sys.argv[2]) + [True]:
    before = set(os.listdir(sys.argv[1]))
    if os.fork() == 0:
        connection = listener.accept()[0]
        for _ in range(200):
            connection.send(b"x")
        while set(os.listdir(sys.argv[1])) <= before:
            connection.send(b"x")
            time.sleep(0.0005)
        sys.exit() if last else os.kill(os.getpid(), 9)
    os.wait()
    most = max(most, len(os.listdir(sys.argv[1])))
print(most, len(os.listdir(sys.argv[1])))
"""
        plain_clients = f"""
import socket
while True:
    with socket.create_connection(("{SERVER}", 7000)) as connection:
        while connection.recv(1000):
            pass
"""
        server = self.world.container(
            self.server, [PYTHON, "-c", searching_servers, self.world.shared, 1000], **self.shared)
        server.stdout.readline()
        self.world.start([*self.client.enter, PYTHON, "-c", plain_clients],
                         stderr=subprocess.DEVNULL)
        self.assertEqual(server.communicate(timeout=PATIENCE)[0].split(), ["1", "0"])


if __name__ == "__main__":
    if os.geteuid() != 0:
        print("skipped: making networks, and containers of other users, needs root")
        sys.exit(77)
    if "RSTEST_OWN_MOUNTS" not in os.environ:
        os.environ["RSTEST_OWN_MOUNTS"] = "1"
        os.execvp("unshare", ["unshare", "--mount", sys.executable, *sys.argv])
    unittest.main()
