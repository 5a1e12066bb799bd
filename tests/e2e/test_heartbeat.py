"""`longboat.heartbeat()`, with the test in the launcher's place."""

import socket
import struct
import sys

import pytest
from fleets import PACKAGE


def beat(box, body, **env):
    env = {**PACKAGE, "LONGBOAT_HEARTBEAT": box.path / "beats", **env}
    script = box.script("from longboat import heartbeat\n" + body)
    return box.run(script, program=[sys.executable], env=env)


def count_and_step(box):
    """See src/base/beat_file.h."""
    name, version, _, count, _, step = struct.unpack_from(
        "4sIqQQq", (box.path / "beats").read_bytes()
    )
    assert (name, version) == (b"lbbt", 1)
    return count, step


@pytest.fixture
def control(box, monkeypatch):
    monkeypatch.chdir(box.path)  # whose path may be too long for a socket
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("control")
        listener.listen(0)
        listener.setblocking(False)
        yield listener


def test_it_counts_by_itself_and_tells_the_launcher_once(box, control):
    beat(box, "for _ in range(5): heartbeat()\nassert 'numpy' not in sys.modules")
    assert count_and_step(box) == (5, 5)
    with control.accept()[0] as caller:
        assert caller.makefile().read() == '{"heartbeat":true}\n'
    with pytest.raises(BlockingIOError):
        control.accept()


def test_a_launcher_that_does_not_answer_holds_nothing_up_and_beats_add_up(box, control):
    for _ in range(3):
        beat(box, "heartbeat(9)")
    assert count_and_step(box) == (3, 9)


def test_it_takes_any_integer_and_goes_on_from_it(box):
    body = """
import numpy
heartbeat(10**30), heartbeat(True), heartbeat(numpy.array(3)), heartbeat(numpy.uint8(255))
heartbeat()
try:
    heartbeat(1.5)
except TypeError:
    print("refused")
"""
    assert beat(box, body).out == "refused\n"
    assert count_and_step(box) == (5, 256)


def test_threads_and_forked_children_may_beat(box):
    body = """
import threading
threads = [threading.Thread(target=lambda: [heartbeat() for _ in range(1000)]) for _ in range(4)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
if os.fork() == 0:
    heartbeat(-1)
    os._exit(0)
assert os.wait()[1] == 0
heartbeat()
"""
    beat(box, body)
    assert count_and_step(box) == (4002, 4001)


@pytest.mark.parametrize(
    "path", [None, "", "missing/beats", ".", "x" * 5000], ids=lambda p: f"{p}"[:9]
)
def test_with_nowhere_to_beat_it_does_nothing(box, path):
    assert beat(box, "heartbeat(), heartbeat(2)", LONGBOAT_HEARTBEAT=path).err == ""
    assert [path.name for path in box.path.iterdir()] == ["worker.py"]


def test_a_file_that_gets_no_room_is_not_touched(box):
    limit = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))\n"
    beat(box, limit + "heartbeat(), heartbeat()")
    assert box.read("beats") == ""


def test_a_missing_library_is_told_of_once(box):
    job = beat(box, "heartbeat(), heartbeat()", LONGBOAT_LIBRARY="/missing/liblongboat.so")
    assert job.err.count("can send no heartbeats: /missing/liblongboat.so") == 1
