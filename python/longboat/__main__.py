"""`python -m longboat`: becomes the program, with this interpreter as the one for workers."""

import os
import sys

if __name__ == "__main__":
    program = os.path.join(os.path.dirname(__file__), "longboat-program")
    environment = {**os.environ, "LONGBOAT_CALLING_PYTHON": sys.executable}
    os.execve(program, ["longboat", *sys.argv[1:]], environment)
