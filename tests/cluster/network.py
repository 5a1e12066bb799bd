"""Hosts as network namespaces on one bridge. Nothing on it can reach the machine's own network."""

import subprocess
from pathlib import Path

from harness import LONGBOAT, wait_until

# In namespaces of its own, a command gets its host's name, a hosts file, and no name server.
ENTER = """
hostname "$0" && mount --bind "$1" /etc/hosts && mount --bind /dev/null /etc/resolv.conf &&
shift && exec "$@"
"""


class Namespace:
    """It lasts as long as a process that reads our pipe, and so never outlives the tests."""

    def __init__(self):
        self.holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        self.pid = self.holder.pid
        wait_until(lambda: Path(f"/proc/{self.pid}/comm").read_text() == "cat\n")
        self.enter = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]
        self.ip("link set lo up")

    def ip(self, *commands):
        self.feed(["ip", "-batch", "-"], "\n".join(commands))

    def feed(self, command, text):
        subprocess.run([*self.enter, *command], input=text + "\n", text=True, check=True)

    def close(self):
        self.holder.communicate()


class Host(Namespace):
    def __init__(self, network, number, name, name_maps_to):
        super().__init__()
        self.network, self.name = network, name
        self.address, self.address6 = f"10.77.0.{number}", f"fd77::{number}"
        self.cable = f"v{number}"
        self.hosts_file = network.directory / f"hosts.{number}"
        own = self.address if name_maps_to == "address" else name_maps_to
        self.hosts_file.write_text("127.0.0.1 localhost\n" + (f"{own} {name}\n" if own else ""))
        # A container engine's bridge: it comes first, and has the same address everywhere.
        self.ip("link add docker0 up type bridge", "addr add 172.17.0.1/16 dev docker0")
        network.ip(
            f"link add {self.cable} type veth peer name net1 netns {self.pid}",
            f"link set {self.cable} master br0 up",
        )
        own = f"{self.address6}/64 nodad" if network.ipv6 else f"{self.address}/24"
        self.ip(f"addr add {own} dev net1", "link set net1 up")
        # The kernel may take a second to mark it as running, and until then libuv passes over it.
        show = [*self.enter, "ip", "link", "show", "net1"]
        wait_until(lambda: b"state UP" in subprocess.check_output(show))

    def command(self, *words):
        inside = ["unshare", "--uts", "--mount", "sh", "-c", ENTER, self.name, self.hosts_file]
        return [*self.enter, *map(str, (*inside, *words))]

    @property
    def longboat(self):
        return self.command(LONGBOAT)

    def cut_off(self):
        """The cable stays plugged in, so the host notices nothing but silence."""
        self.network.ip(f"link set {self.cable} nomaster")

    def reconnect(self):
        self.network.ip(f"link set {self.cable} master br0")
        self.ip("neigh flush all")

    def firewall(self, *rules):
        chain = "type filter hook input priority 0;" + "".join(f"{rule};" for rule in rules)
        self.feed(["nft", "-f", "-"], f"flush ruleset\ntable inet t {{ chain c {{ {chain} }}; }}")


class Network(Namespace):
    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        self.ipv6 = False
        self.hosts = []
        self.ip("link add br0 up type bridge")

    def host(self, name=None, name_maps_to="127.0.1.1"):
        """By default its name maps to loopback, as Debian's installer has it."""
        number = len(self.hosts) + 1
        self.hosts.append(Host(self, number, name or f"n{number}", name_maps_to))
        return self.hosts[-1]

    def close(self):
        for namespace in self.hosts:
            namespace.close()
        super().close()
