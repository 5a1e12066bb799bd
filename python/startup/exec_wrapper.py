#!/bin/sh
""":"
# `longboat exec` puts this on PATH under a launcher's name, so that the hook outlasts a line such
# as `PYTHONPATH=. torchrun`. It runs the real program, both as a shell script and as Python.
bin=${0%/*}
rest=:$PATH:
while case $rest in *":$bin:"*) true ;; *) false ;; esac do
    rest=${rest%%":$bin:"*}:${rest#*":$bin:"}
done
rest=${rest#:}
export PATH="${rest%:}" PYTHONPATH="${bin%/*}${PYTHONPATH:+:$PYTHONPATH}"
exec "${0##*/}" "$@"
"""

import os
import shutil
import sys

here, name = os.path.split(__file__)
others = ":".join(entry for entry in os.environ["PATH"].split(":") if entry != here)
paths = [os.path.dirname(here), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = ":".join(filter(None, paths))
os.execv(sys.executable, [sys.executable, shutil.which(name, path=others) or name, *sys.argv[1:]])
