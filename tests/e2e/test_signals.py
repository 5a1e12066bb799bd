"""Signals to the launcher, and what its workers get."""

import os
import signal

import pytest
from harness import FOREVER, LONGBOAT, children_of, column, state_of, wait_until

# Notes each signal, and exits with 0 when the test says that its checkpoint is done.
CHECKPOINTING = """
received = []
def note(number, frame):
    received.append(number)
for name in ("SIGTERM", "SIGINT", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGHUP"):
    if signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
        signal.signal(getattr(signal, name), note)
ready()
while not os.path.exists("saved"):
    tell(f"received.{RANK}", received)
    time.sleep(0.005)
"""


def start(box, flags="", **options):
    line = f"torchrun --nproc-per-node 2 --shutdown-timeout {FOREVER} {flags}"
    job = box.start(line, box.script(CHECKPOINTING), **options)
    box.ready(2)
    return job


def await_signals(box, *numbers):
    wait_until(lambda: all(box.told(f"received.{rank}") == list(numbers) for rank in (0, 1)))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT])
def test_a_stop_is_passed_on_and_is_no_success_even_if_workers_exit_0(box, number):
    job = start(box, "--max-restarts 3")
    job.send(number)
    await_signals(box, number)
    box.touch("saved")
    job.finish(128 + number)
    assert job.err.endswith(f"{number.name}\n")
    assert column(box.events("job_ended"), "outcome") == ["signalled"]
    assert [event["exit_code"] + event["signal"] for event in box.events("worker_exited")] == [0, 0]


def test_workers_are_killed_when_the_grace_time_is_over(box):
    job = start(box, "--shutdown-timeout 0.2")
    job.send(signal.SIGTERM)
    assert "killing ranks 0-1" in job.finish(143).err
    sent = box.events("workers_signalled")
    assert [event["signal"] for event in sent] == [signal.SIGTERM, signal.SIGKILL]
    assert sent[1]["time"] - box.events("signal_received")[0]["time"] >= 0.19


def test_a_long_wait_says_what_it_is_for_and_a_second_ctrl_c_ends_it(box):
    job = start(box)
    job.send(signal.SIGINT)
    wait_until(lambda: "waiting for ranks 0-1 to exit" in job.err)
    job.send(signal.SIGINT)
    job.finish(130)


def test_a_scheduler_that_signals_every_process_counts_once(box):
    job = start(box)
    for pid in (job.pid, *children_of(job.pid), job.pid):
        os.kill(pid, signal.SIGTERM)
    await_signals(box, signal.SIGTERM)
    job.send(signal.SIGUSR1)
    await_signals(box, signal.SIGTERM, signal.SIGUSR1)
    box.touch("saved")
    job.finish(143)


def test_user_signals_are_passed_on_and_the_job_continues(box):
    job = start(box)
    job.send(signal.SIGUSR1)
    await_signals(box, signal.SIGUSR1)
    job.send(signal.SIGUSR2)
    await_signals(box, signal.SIGUSR1, signal.SIGUSR2)
    box.touch("saved")
    job.finish(0)


def test_a_user_signal_stops_the_job_if_it_is_listed(box):
    job = start(box, "--signals-to-handle SIGTERM,SIGUSR1")
    job.send(signal.SIGUSR1)
    await_signals(box, signal.SIGUSR1)
    box.touch("saved")
    job.finish(128 + signal.SIGUSR1)


def test_nohup(box):
    job = start(box, program=["nohup", LONGBOAT])
    os.killpg(job.pid, signal.SIGHUP)
    job.send(signal.SIGUSR1)
    await_signals(box, signal.SIGUSR1)
    box.touch("saved")
    job.finish(0)


@pytest.mark.parametrize("runner", ["python3", "exec bash -mc 'python3 $0; true'"])
def test_a_trainer_behind_a_wrapper_script_gets_the_signal_and_the_grace_time(box, runner):
    wrapper = box.shell_script(f"{runner} {box.script(CHECKPOINTING)}; echo unreachable")
    job = box.start(f"run --nproc_per_node 2 --shutdown-timeout {FOREVER}", wrapper)
    box.ready(2)
    job.send(signal.SIGTERM)
    wait_until(lambda: "waiting for pid" in job.err)
    await_signals(box, signal.SIGTERM)
    box.touch("saved")
    job.finish(143)
    assert column(box.events("workers_signalled"), "signal") == [signal.SIGTERM]


def test_a_suspended_worker_is_woken_to_stop(box):
    job = start(box)
    pid = box.told("ready.1")
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: state_of(pid) == "T")
    job.send(signal.SIGTERM)
    await_signals(box, signal.SIGTERM)
    box.touch("saved")
    job.finish(143)


def test_ctrl_z_suspends_the_whole_job(box):
    job = start(box, start_new_session=False, preexec_fn=os.setpgrp)
    everyone = [job.pid, *box.ready(2)]
    job.send(signal.SIGTSTP)
    wait_until(lambda: all(state_of(pid) == "T" for pid in everyone))
    box.touch("saved")
    job.send(signal.SIGCONT)
    job.finish(0)


def test_workers_start_with_no_signal_blocked_or_ignored(box):
    def ignore_signals():
        for number in (signal.SIGINT, signal.SIGCHLD, signal.SIGPIPE):
            signal.signal(number, signal.SIG_IGN)

    job = box.run("run grep -E ^Sig(Blk|Ign) /proc/self/status", preexec_fn=ignore_signals)
    masks = [int(line.split()[1], 16) & 0x7FFFFFFF for line in job.out.splitlines()]
    assert masks == [0, 0]


def test_a_user_signal_finds_the_trainer_behind_a_wrapper_script(box):
    wrapper = box.shell_script(f"python3 {box.script(CHECKPOINTING)}; echo finished")
    job = box.start("run --nproc_per_node 2", wrapper)
    box.ready(2)
    job.send(signal.SIGUSR1)
    await_signals(box, signal.SIGUSR1)
    box.touch("saved")
    assert job.finish(0).out == "finished\n"


def test_a_limit_on_cpu_time_stops_the_job_gracefully(box):
    job = start(box)
    job.send(signal.SIGXCPU)
    await_signals(box, signal.SIGTERM)
    box.touch("saved")
    job.finish(128 + signal.SIGXCPU)


def test_a_program_that_a_signal_handler_starts_is_not_hit_by_that_signal(box):
    script = box.shell_script("""
        trap 'sleep 0.1; echo saved $?; exit' TERM
        (: >ready.$RANK; exec sleep 3600) &
        wait
    """)
    job = box.start("run --nproc_per_node 40 --show-ranks all", script)
    wait_until(lambda: len(list(box.path.glob("ready.*"))) == 40)
    job.send(signal.SIGTERM)
    assert job.finish(143).out == "saved 0\n" * 40


def test_a_trainer_keeps_its_grace_time_once_it_ignores_the_signal_and_its_wrapper_has_left(box):
    script = box.script("""
        def save(*_):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            tell("saving"), wait_for("saved"), sys.exit(0)
        signal.signal(signal.SIGTERM, save)
        ready(), hang()
    """)
    wrapper = box.shell_script(f"""
        trap 'until test -e saving; do :; done' TERM
        python3 {script} &
        wait
        exit 0
    """)
    job = box.start(f"run --shutdown-timeout {FOREVER}", wrapper)
    box.ready(1)
    job.send(signal.SIGTERM)
    wait_until(lambda: "waiting for pid" in job.err)
    box.touch("saved")
    job.finish(143)
    assert column(box.events("workers_signalled"), "signal") == [signal.SIGTERM]
