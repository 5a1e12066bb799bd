"""Real etcd members, each on a host of its own."""

import json
import os
import subprocess

from harness import wait_until

# For trying another release than the system's.
SERVER = os.environ.get("LONGBOAT_TEST_ETCD", "etcd")


class Etcd:
    def __init__(self, network, size, flags=(), scheme="http"):
        self.directory = network.directory
        self.hosts = [network.host() for _ in range(size)]
        self.scheme, self.flags = scheme, list(flags)
        self.endpoints = ",".join(f"{host.address}:2379" for host in self.hosts)
        self.client_flags = []
        self.members = {}

    def start_member(self, host):
        peers = ",".join(f"{other.name}=http://{other.address}:2380" for other in self.hosts)
        clients, own = f"{self.scheme}://{host.address}:2379", f"http://{host.address}:2380"
        words = f"""--name {host.name} --data-dir {self.directory}/etcd.{host.name}
            --listen-client-urls {self.scheme}://0.0.0.0:2379 --advertise-client-urls {clients}
            --listen-peer-urls {own} --initial-advertise-peer-urls {own}
            --initial-cluster {peers}"""
        with (self.directory / f"etcd.{host.name}.log").open("ab") as log:
            command = host.command(SERVER, *words.split(), *self.flags)
            self.members[host] = subprocess.Popen(command, stdout=log, stderr=log, env=ENVIRONMENT)

    def start(self):
        for host in self.hosts:
            self.start_member(host)
        wait_until(lambda: all(self.ctl("get x", host).returncode == 0 for host in self.hosts))
        return self

    def kill(self, host):
        member = self.members.pop(host)
        member.kill()
        member.wait()

    def cut_off(self, host):
        host.cut_off()
        self.members[host] = self.members.pop(host)  # so that it is the last to be asked

    def lease_of(self, key):
        return f"{json.loads(self.ctl(f'get -w json {key}').stdout)['kvs'][0]['lease']:x}"

    def await_renewals(self, lease, count):
        """A renewal shows as a rise in the time that is left, as does etcd's own election."""
        left = [float("inf")]

        def has_risen_enough():
            answer = self.ctl(f"lease timetolive -w json --command-timeout=1s {lease}")
            if answer.returncode == 0:
                left.append(json.loads(answer.stdout)["ttl"])
                assert left[-1] >= 0
            return sum(later > earlier for earlier, later in zip(left, left[1:])) > count

        wait_until(has_risen_enough)

    def close(self):
        for host in list(self.members):
            self.kill(host)

    def ctl(self, line, host=None):
        host = host or next(iter(self.members))
        endpoint = f"--endpoints={self.scheme}://{host.address}:2379"
        command = host.command("etcdctl", endpoint, *self.client_flags, *line.split())
        return subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT)

    def get(self, key):
        answer = self.ctl(f"get --print-value-only {key}")
        assert answer.returncode == 0, answer.stderr
        return json.loads(answer.stdout or "null")

    def leader(self):
        def leads(host):
            answer = self.ctl("endpoint status -w json", host)
            status = answer.returncode == 0 and json.loads(answer.stdout)[0]["Status"]
            return status and status.get("leader") == status["header"]["member_id"]

        return wait_until(lambda: next(filter(leads, self.members), None))


ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"}
