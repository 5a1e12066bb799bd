"""Health checks, and nodes that are set aside."""

import pytest
from harness import DUMP, FOREVER, column
from nodes import Nodes, await_words


def with_spare(box, port, flags=""):
    box.shell_script('echo $LONGBOAT_GENERATION >> checked.$NODE; test ! -e "sick.$NODE"', "check")
    line = f"run --master 127.0.0.1:{port} --node-timeout {FOREVER} --restart-backoff 0"
    return Nodes(box, f"{line} --health-check ./check {flags}")


def test_the_check_runs_before_each_generation(box):
    script = box.script("open('order', 'a').write('worker\\n'); sys.exit(ATTEMPT == 0)")
    box.run("torchrun --max-restarts 1 --health-check", "echo check >> order", script)
    assert box.read("order").split() == ["check", "worker"] * 2


@pytest.mark.parametrize(
    ("check", "words"),
    [("echo too hot; exit 3", "failed with status 3"), ("sleep 3600", "took more than 0.5 s")],
)
def test_a_lone_node_that_fails_its_check_starts_nothing(box, check, words):
    timeout = 0.5 if "sleep" in check else FOREVER
    line = f"run --max_restart 3 --health-check-timeout {timeout} --health-check"
    job = box.run(line, check, box.script(DUMP), status=125)
    assert f"health check {words}" in job.err and not box.seen()
    assert ("too hot" in job.err) == ("hot" in check)
    assert box.events("job_ended")[0]["outcome"] == "unhealthy"


@pytest.mark.parametrize(("sick", "rest"), [("a", "bc"), ("b", "ac")])
def test_a_spare_takes_over_from_a_node_that_fails_its_check(box, port, sick, rest):
    nodes = with_spare(box, port, "--nnodes 2 --max_restart 1")
    nodes.join("abc")
    assert nodes.names(0, 2) == "ab"
    box.touch(f"sick.{sick}")
    box.touch("fail.0.1")
    assert nodes.names(2, 2) == rest
    assert set(column(nodes.generation(2, 2), "LONGBOAT_RESTART_COUNT")) == {"1"}
    assert all("set aside" in job.err for job in nodes.finish())
    assert "health check failed" in nodes.events(sick, "node_set_aside")[0]["why"]
    assert box.read("checked.c").split() == ["2"]


def test_a_spare_that_comes_just_after_a_failed_check_is_taken(box, port):
    box.touch("sick.b")
    nodes = with_spare(box, port, "--nnodes 2")
    nodes.join("a")
    await_words(nodes.start("b"), "set aside")
    nodes.start("c")
    assert nodes.names(1, 2) == "ac"
    nodes.finish()


def test_a_job_with_no_healthy_node_for_a_rank_fails_and_says_why(box, port):
    box.touch("sick.b")
    nodes = with_spare(box, port, "--nnodes 2")
    nodes.join("a")
    nodes.start("b")
    nodes.finish(125)
    for name in "ab":
        (end,) = nodes.events(name, "job_ended")
        assert end["outcome"] == "unhealthy" and "health check failed" in end["error"]


def test_an_elastic_job_goes_on_without_it(box, port):
    box.touch("sick.b")
    nodes = with_spare(box, port, f"--nnodes 2:3 --elastic_timeout {FOREVER}")
    nodes.join("ab")
    nodes.start("c")
    assert nodes.names(1, 2) == "ac"
    nodes.finish()


@pytest.mark.parametrize(("names", "last"), [("abc", "ac"), ("ab", "ab")])
def test_a_node_that_keeps_causing_failures_is_set_aside_if_it_can_be(box, port, names, last):
    nodes = with_spare(box, port, "--nnodes 2 --max_restart 5 --max-node-failures 2")
    nodes.join(names)
    for generation in range(2):
        assert nodes.names(generation, 2) == "ab"
        box.touch(f"fail.{generation}.1")
    assert nodes.names(2, 2) == last
    nodes.finish()
    reasons = column(nodes.events("b", "node_set_aside"), "why")
    assert ["2 failures" in why for why in reasons] == [True] * (last == "ac")


def test_a_coordinator_that_is_set_aside_does_not_wait_for_ever(box, port):
    nodes = with_spare(box, port, f"--nnodes 1:2 --max_restart 1 --elastic_timeout {FOREVER}")
    box.touch("sick.a")
    (host,) = nodes.join("a", flags="--join-timeout 3")
    nodes.start("b")
    assert nodes.names(1, 1) == "b"
    nodes.kill("b")
    host.finish(124)
    assert column(nodes.events("a", "job_ended"), "outcome") == ["timed_out"]


def test_the_owner_can_stop_a_launcher_that_a_job_with_no_token_does_not_obey(box, port):
    nodes = with_spare(box, port, "--nnodes 2 --no-token")
    nodes.join("abc")
    nodes.generation(0, 2)
    spare = nodes.jobs.pop("c")
    box.run("stop log/c")
    spare.finish(143)
    nodes.finish()
