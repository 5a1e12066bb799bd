"""The launcher on a real terminal."""

import fcntl
import os
import select
import struct
import termios

import pytest
from harness import FOREVER, wait_until


class Terminal:
    def __init__(self):
        self.master, self.slave = os.openpty()
        self.screen = ""
        self.resize(100)

    def resize(self, columns):
        size = struct.pack("4H", 24, columns, 0, 0)
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, size)

    def start(self, box, *words):
        def take_control():
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)

        ends = dict.fromkeys(["stdin", "stdout", "stderr"], self.slave)
        return box.start(*words, preexec_fn=take_control, **ends)

    def shows(self, text):
        while select.select([self.master], [], [], 0)[0]:
            self.screen += os.read(self.master, 65536).decode()
        return text in self.screen

    def expect(self, text):
        wait_until(lambda: self.shows(text))

    def type(self, keys):
        os.write(self.master, keys.encode())


@pytest.fixture
def terminal():
    terminal = Terminal()
    yield terminal
    os.close(terminal.slave)
    os.close(terminal.master)


def test_torchrun_workers_see_a_terminal_and_its_size(box, terminal):
    script = box.script("""
        print("terminal", sys.stdout.isatty(), sys.stderr.isatty(), os.get_terminal_size().columns)
        while os.get_terminal_size().columns != 50:
            time.sleep(0.005)
    """)
    job = terminal.start(box, "torchrun", script)
    terminal.expect("terminal True True 100\r\n")
    terminal.resize(50)
    job.finish()


@pytest.mark.parametrize("dialect", ["run", "torchrun"])
def test_pdb(box, terminal, dialect):
    job = terminal.start(
        box, f"{dialect} --nproc_per_node 2", box.script("RANK or breakpoint()\npass")
    )
    terminal.expect("(Pdb) ")
    terminal.type("p 6 * 7\n")
    terminal.expect("42\r\n(Pdb) ")
    terminal.type("c\n")
    job.finish()


def test_ctrl_c_reaches_each_worker_once_and_a_second_one_kills(box, terminal):
    script = box.script("""
        signal.signal(signal.SIGINT, lambda *_: os.write(1, b"saving %d\\n" % RANK))
        ready(), hang()
    """)
    job = terminal.start(box, f"torchrun --nproc-per-node 2 --shutdown-timeout {FOREVER}", script)
    box.ready(2)
    terminal.type("\x03")
    terminal.expect("saving 0")
    terminal.expect("saving 1")
    terminal.type("\x03")
    job.finish(130)
    terminal.expect("job stopped by SIGINT")
    assert terminal.screen.count("saving") == 2
