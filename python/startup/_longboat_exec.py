"""The hook of `longboat exec`: where this Python would be a launcher, Longboat is.

It lies in the directory that src/supervise/exec/exec_dir.h describes. Every Python under the
command loads it, so it imports nothing until it has a job to start.
"""

import os
import sys

from _longboat_imports import Loader, after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any, NoReturn

HERE = os.path.dirname(__file__)
PROGRAM = os.path.join(HERE, "longboat")

# Longboat's command for each module that is a launcher.
COMMANDS = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torch.distributed.launch",
    "deepspeed.launcher.runner": "deepspeed",
}
ACCELERATE = "accelerate.commands.launch"
FORWARDED_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
MAX_ENTRY_SCRIPT_BYTES = 2048


def read(path: str, limit: int = -1) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read(limit))
    except OSError:
        return ""


def launcher_variables(variables: "Mapping[str, str]") -> "dict[str, str]":
    return {**variables, "LONGBOAT_EXEC": HERE, "LONGBOAT_CALLING_PYTHON": sys.executable}


def flush_output() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()


# A process that is nothing but a launcher


def module_of_entry_script(path: str) -> "str | None":
    """The launcher that a script such as `torchrun` calls, if the script does nothing else."""
    if os.path.basename(path) not in ("torchrun", "deepspeed", "ds"):
        return None
    lines = [line.strip() for line in read(path, MAX_ENTRY_SCRIPT_BYTES).splitlines()]
    usual = ("#", "'''exec' ", "' '''", "if __name__ ==", "if sys.argv[0]", "elif sys.argv[0]")
    rest = [
        line
        for line in lines
        if line not in ("", "import re", "import sys", "main()", "sys.exit(main())")
        and not line.startswith((*usual, "sys.argv[0] = "))
    ]
    return next((name for name in COMMANDS if rest == [f"from {name} import main"]), None)


def main_module() -> "str | None":
    argv = getattr(sys, "argv", [""])  # before Python 3.8 it is set later
    if argv[0] != "-m":
        return module_of_entry_script(argv[0])
    # The module's name is not in argv yet. It may be attached to its flag.
    word = "".join(read("/proc/self/cmdline").split("\0")[:-1][-len(argv) :][:1])
    return word.partition("m")[2] if word.startswith("-") else word


def before_script() -> None:
    """Spares such a process the import of its framework. Any other is caught at its call."""
    command = COMMANDS.get(main_module() or "")
    if command:
        flush_output()
        os.execve(PROGRAM, ["longboat", command, *sys.argv[1:]], launcher_variables(os.environ))


# A tool that calls a launcher, and goes on afterwards


def fail(status: int, pid: int) -> "NoReturn":
    """Raises what a tool catches from torchrun. If none does, Python exits without a traceback."""
    errors: Any = sys.modules.get("torch.distributed.elastic.multiprocessing.errors")
    if not errors:
        raise SystemExit(status)

    class JobFailed(SystemExit, errors.ChildFailedError):  # type: ignore[misc]
        def __str__(self) -> str:
            return f"the job failed with status {status}"

    error = JobFailed(status)
    error.name = "longboat"
    error.failures = {-1: errors.ProcessFailure(-1, pid, status, "")}  # the report has the rank
    raise error


def run_job(words: "list[str]", variables: "Mapping[str, str]") -> None:
    import signal
    import subprocess
    import threading

    flush_output()
    variables = {**launcher_variables(variables), "LONGBOAT_EXEC_CALLER": str(os.getpid())}
    launcher = subprocess.Popen(["longboat", *words], executable=PROGRAM, env=variables)
    received = []

    def forward(number: int, _frame: object) -> None:
        received.append(number)
        launcher.send_signal(number)

    handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in (getattr(signal, name) for name in FORWARDED_SIGNALS):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                handlers[number] = signal.signal(number, forward)
    try:
        status = launcher.wait()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    status = 128 - status if status < 0 else status
    # A job that was stopped has not failed, and a tool is not to try it again.
    if status and (status - 128 in received or os.path.exists(os.path.join(HERE, "stopped"))):
        raise SystemExit(status)
    if status:
        fail(status, launcher.pid)


def was_typed(flags: "list[str]") -> bool:
    return any(word.partition("=")[0] in flags for word in sys.argv)


def torchrun_words(args: "Any", parser: "Any", variables: "dict[str, str]") -> "list[str]":
    """Turns parsed options back into words. Defaults stay out, so that Longboat's can apply."""
    words = []
    is_static = getattr(args, "rdzv_backend", None) == "static"
    for action in parser._actions:
        flags = [flag for flag in action.option_strings if flag.startswith("--")]
        value = getattr(args, action.dest, None)
        if not flags or action.dest == "use_env":
            continue
        if action.dest == "rdzv_conf" and is_static and int(getattr(args, "node_rank", 0) or 0):
            # On one machine it could take the port that node 0's tool is about to check.
            value = ",".join(filter(None, ["is_host=0", value]))
        is_needed = was_typed(flags) or (is_static and action.dest in ("node_rank", "master_addr"))
        if str(value) == str(action.default) and not is_needed:
            continue
        if value is None or value is False or value == []:
            if action.default:  # it came from this variable, and no word turns it off
                variables.pop("PET_" + action.dest.upper(), None)
            continue
        if isinstance(value, (list, tuple)):
            value = ",".join(str(item).replace(",", ",,") for item in value)
        words.append(flags[0] if action.nargs == 0 else f"{flags[0]}={value}")
    return [*words, "--", *map(str, [args.training_script, *args.training_script_args])]


def change_torchrun(module: "Any") -> None:
    def run(args: "Any") -> None:
        variables = dict(os.environ)
        command = "torchrun" if getattr(args, "use_env", True) else "torch.distributed.launch"
        run_job([command, *torchrun_words(args, module.get_args_parser(), variables)], variables)

    module.run = run


def change_deepspeed(module: "Any") -> None:
    def main(args: "list[str] | None" = None) -> None:
        run_job(["deepspeed", *(sys.argv[1:] if args is None else args)], os.environ)

    module.main = main


def add_own_options(parser: "Any") -> "Any":
    """For `longboat accelerate launch`. Only accelerate's parser knows where its options end."""
    import argparse
    import shlex

    class PassOn(argparse.Action):
        def __call__(self, parser: "Any", namespace: "Any", value: "Any", _: "Any" = None) -> None:
            word = self.option_strings[0] + ("" if self.nargs == 0 else "=" + value)
            with open(os.path.join(HERE, "options"), "ab") as file:
                file.write(os.fsencode(" " + shlex.quote(word)))

    for line in read(os.path.join(HERE, "flags")).splitlines():
        name, count = line.split()
        flags = list(dict.fromkeys(["--" + name, "--" + name.replace("-", "_")]))
        if not any(flag in parser._option_string_actions for flag in flags):
            hidden = argparse.SUPPRESS
            parser._add_action(PassOn(flags, hidden, 0 if count == "0" else None, help=hidden))
    return parser


def without_hook(variables: "Mapping[str, str]") -> "dict[str, str]":
    kept = {name: value for name, value in variables.items() if not name.startswith("LONGBOAT_")}
    for name in ("PATH", "PYTHONPATH"):
        rest = [entry for entry in kept.pop(name, HERE).split(":") if not entry.startswith(HERE)]
        if rest:
            kept[name] = ":".join(rest)
    return kept


def change_accelerate(module: "Any") -> None:
    make_parser = module.launch_command_parser
    to_lines = getattr(module, "convert_dict_to_env_variables", None)

    def simple_launcher(args: "Any") -> None:
        if getattr(args, "mpirun_hostfile", None):
            sys.stderr.write(
                "longboat: error: cannot supervise ranks that mpirun starts; leave out "
                "mpirun_hostfile, and use --multi_gpu with ACCELERATE_USE_CPU=true for CPUs\n"
            )
            raise SystemExit(2)
        _, variables = module.prepare_simple_launcher_cmd_env(args)
        words = ["--" + name for name in ("module", "no_python") if getattr(args, name)]
        if args.max_restarts or "max_restarts" in getattr(args, "nondefault", ()):
            words.append(f"--max-restarts={args.max_restarts}")
        if getattr(args, "log_dir", None):
            words.append(f"--log-dir={args.log_dir}")
        script = [args.training_script, *args.training_script_args]
        run_job(["single-process", *words, "--", *script], variables)

    module.simple_launcher = simple_launcher
    module.launch_command_parser = lambda *a, **k: add_own_options(make_parser(*a, **k))
    if to_lines:  # they go into .deepspeed_env, and so to workers and to later jobs
        module.convert_dict_to_env_variables = lambda variables: to_lines(without_hook(variables))


CHANGES = {
    "torch.distributed.run": change_torchrun,
    "deepspeed.launcher.runner": change_deepspeed,
    ACCELERATE: change_accelerate,
}


class MainLoader(Loader):
    def get_code(self, name: str) -> "Any":
        """runpy would run a second copy of the module, which has not been changed."""
        return compile(f"from {name} import main\nmain()", name, "exec")


def hide_repeated_failure() -> None:
    """A tool that checks its torchrun's status would bury the report under its own traceback."""
    show = sys.excepthook

    def excepthook(kind: "Any", error: "Any", traceback: "Any") -> None:
        jobs = os.path.join(HERE, "jobs")
        if kind.__name__ == "CalledProcessError" and os.path.isdir(jobs):
            statuses = [read(os.path.join(jobs, name)) for name in os.listdir(jobs)]
            if str(getattr(error, "returncode", None)) in statuses:
                return
        show(kind, error, traceback)

    sys.excepthook = excepthook


def install() -> None:
    after_import(CHANGES, lambda module: CHANGES[module.__name__](module), MainLoader)
    hide_repeated_failure()
