"""A FUSE file system over a directory, which can be made to hang or to be slow.

A request that it holds cannot be interrupted, even by SIGKILL. As on NFS, every close() waits for
it too. It is mounted in a namespace of its own, so that nothing else can come to wait for it.
"""

import ctypes
import errno
import os
import select
import struct
import subprocess
import sys
import time
from contextlib import suppress

LARGEST_WRITE = 128 << 10
DIRECT_IO = 1
BIG_WRITES = 1 << 5
SETS_SIZE = 1 << 3
OPERATIONS = {
    1: "lookup",
    3: "getattr",
    4: "setattr",
    5: "readlink",
    6: "symlink",
    9: "mkdir",
    10: "unlink",
    11: "rmdir",
    12: "rename",
    13: "link",
    14: "open",
    15: "read",
    16: "write",
    17: "statfs",
    18: "release",
    25: "flush",
    26: "init",
    27: "opendir",
    28: "readdir",
    29: "flush",
    35: "create",
}
NO_REPLY = {2, 36, 42}  # forget, interrupt, and forget several


class Server:
    """Each operation takes a path and the request's body, and returns the reply's."""

    def __init__(self, root):
        self.paths = [None, root]
        self.mode = "works"

    def attributes(self, path):
        s = os.lstat(path)
        sizes = (s.st_ino, s.st_size, s.st_blocks, 0, 0, 0)
        return struct.pack("6Q10I", *sizes, 0, 0, 0, s.st_mode, s.st_nlink, 0, 0, 0, 4096, 0)

    def lookup(self, path, name):
        path += b"/" + name.rstrip(b"\0")
        attributes = self.attributes(path)
        if path not in self.paths:
            self.paths.append(path)
        return struct.pack("4Q2I", self.paths.index(path), 0, 0, 0, 0, 0) + attributes

    def getattr(self, path, _):
        return bytes(16) + self.attributes(path)

    def setattr(self, path, body):
        valid, size = struct.unpack_from("I12xQ", body)
        if valid & SETS_SIZE:
            os.truncate(path, size)
        return self.getattr(path, body)

    def mkdir(self, path, body):
        os.mkdir(path + b"/" + body[8:-1])
        return self.lookup(path, body[8:])

    def unlink(self, path, name):
        os.unlink(path + b"/" + name[:-1])

    def rmdir(self, path, name):
        os.rmdir(path + b"/" + name[:-1])

    def readlink(self, path, _):
        return os.readlink(path)

    def symlink(self, path, body):
        name, target, _ = body.split(b"\0")
        os.symlink(target, path + b"/" + name)
        return self.lookup(path, name)

    def link(self, path, body):
        os.link(self.paths[struct.unpack_from("Q", body)[0]], path + b"/" + body[8:-1])
        return self.lookup(path, body[8:])

    def rename(self, path, body):
        """Of a file, within its directory."""
        old, new = (path + b"/" + name for name in body[8:-1].split(b"\0"))
        os.rename(old, new)
        self.paths = [{old: new, new: b""}.get(known, known) for known in self.paths]

    def open(self, path, _):
        return struct.pack("QII", os.open(path, os.O_RDWR | os.O_CREAT), DIRECT_IO, 0)

    def create(self, path, body):
        opened = self.open(path + b"/" + body[16:-1], body)
        return self.lookup(path, body[16:]) + opened

    def read(self, _, body):
        fd, offset, size = struct.unpack_from("QQI", body)
        return os.pread(fd, size, offset)

    def write(self, _, body):
        if self.mode == "slow":
            time.sleep(0.002)
        fd, offset = struct.unpack_from("QQ", body)
        return struct.pack("II", os.pwrite(fd, body[40:], offset), 0)

    def statfs(self, *_):
        return bytes(80)

    def release(self, _, body):
        os.close(struct.unpack_from("Q", body)[0])

    def flush(self, *_):
        pass

    def init(self, *_):
        return struct.pack("4I2HI", 7, 22, 0, BIG_WRITES, 0, 0, LARGEST_WRITE)

    def opendir(self, *_):
        return bytes(16)

    def readdir(self, path, body):
        if self.mode == "listings fail":
            raise OSError(errno.EIO, "")
        _, offset, size = struct.unpack_from("QQI", body)
        entries = b""
        for number, name in list(enumerate(sorted(os.listdir(path)), 1))[offset:]:
            entry = struct.pack("QQII", 1, number, len(name), 0) + name + bytes(-len(name) % 8)
            if len(entries + entry) > size:
                break
            entries += entry
        return entries

    def handle(self, device, request):
        """False if the request is to be held."""
        code, unique, node = struct.unpack_from("4xIQQ", request)
        name = OPERATIONS.get(code)
        if code in NO_REPLY:
            return True
        if self.mode == "hangs" or (self.mode == "writes hang" and name == "write"):
            return False
        error, body = errno.ENOSYS, b""
        try:
            if name:
                error, body = 0, getattr(self, name)(self.paths[node], request[40:]) or b""
        except OSError as failure:
            error = failure.errno
        os.write(device, struct.pack("IiQ", 16 + len(body), -error, unique) + body)
        return True


def serve(root, mount):
    """Each line of input is the next mode, and is echoed once it holds."""
    device = os.open("/dev/fuse", os.O_RDWR | os.O_NONBLOCK)
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0".encode()
    assert ctypes.CDLL(None).mount(b"test", mount, b"fuse", ctypes.c_ulong(0), options) == 0
    server, held = Server(root), []
    while True:
        if sys.stdin in select.select([sys.stdin, device], [], [])[0]:
            server.mode = sys.stdin.readline().strip()
            if not server.mode:
                return
            held = [request for request in held if not server.handle(device, request)]
            print(server.mode, flush=True)
        with suppress(BlockingIOError):
            request = os.read(device, 2 * LARGEST_WRITE)
            if not server.handle(device, request):
                held.append(request)


class HangingDisk:
    """Commands that start with `enter` find it at `mount`. Tests read its files in `path`.

    With no `working_dir`, it is mounted in the caller's namespace.
    """

    def __init__(self, base, working_dir=None):
        self.path, self.mount = base / "disk", base / "mount"
        self.path.mkdir()
        self.mount.mkdir()
        command = [sys.executable, __file__, self.path, self.mount]
        command = ["unshare", "--mount", *command] if working_dir else command
        pipe = subprocess.PIPE
        self.server = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, bufsize=1)
        self.enter = ["nsenter", f"--mount=/proc/{self.server.pid}/ns/mnt"]
        self.enter += ["env", "--chdir", str(working_dir)]
        self.set("works")

    def set(self, mode):
        """One of "works", "slow", "writes hang", "hangs" and "listings fail"."""
        print(mode, file=self.server.stdin)
        assert self.server.stdout.readline().strip() == mode

    def close(self):
        self.server.communicate()


if __name__ == "__main__":
    serve(*map(os.fsencode, sys.argv[1:]))
