"""The shim's entry point: Python imports this while it starts. See _longboat_standby.

Any Python can run this file, so that one too old for the rest still starts its script.
"""

import os
import sys

HERE = os.path.dirname(__file__)


def run_without_shim(settings, reason):  # type: (str, str) -> None
    """Lets a worker run as if there were no shim. A standby must not reach its script."""
    socket = int(settings.partition('"socket":')[2].partition(",")[0])
    is_standby = '"role":"standby"' in settings.replace(" ", "")
    try:
        if is_standby:
            os.write(socket, b"unfit " + reason[:500].encode("ascii", "replace") + b"\n")
        os.close(socket)
    except OSError:  # a wrapper around Python has closed it
        pass
    if is_standby:
        os._exit(0)
    directories = os.environ.pop("PYTHONPATH", "").split(os.pathsep)
    rest = [directory for directory in directories if os.path.abspath(directory) != HERE]
    if rest:
        os.environ["PYTHONPATH"] = os.pathsep.join(rest)


def begin():  # type: () -> None
    settings = os.environ.pop("LONGBOAT_STANDBY", None)
    before = set(sys.modules)
    path = [directory for directory in sys.path if directory != HERE]
    # Nothing of the user's may stand in for what the shim imports.
    library = os.path.dirname(os.__file__)
    sys.path[:] = [HERE] + [f for f in path if f.startswith(library) or f.endswith("lib-dynload")]
    run = None
    try:
        if settings is not None:
            from _longboat_standby import prepare

            run = prepare(settings, HERE)
    except Exception as error:
        run_without_shim(settings or "", "the standby's code failed: " + repr(error))
    sys.path[:] = path
    for directory in [
        directory for directory in sys.path_importer_cache if directory.startswith(HERE)
    ]:
        del sys.path_importer_cache[directory]
    for name in set(sys.modules) - before:
        del sys.modules[name]
    if run:
        run()


begin()
# The real sitecustomize takes this one's place. If there is none, site expects this ImportError.
itself = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
