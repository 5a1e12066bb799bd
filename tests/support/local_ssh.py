"""An `ssh` whose hosts are all this machine. Each login gets a clean environment."""

from harness import MARK

KEPT = f"HOME PATH LANG TMPDIR XDG_STATE_HOME ASAN_OPTIONS UBSAN_OPTIONS {MARK}"
SSH = f"""#!/bin/sh
echo "$*" >> "$HOME/logins"
for word; do host=$command command=$word; done
for name in {KEPT}; do eval "kept=\\"$kept $name=\\$$name\\""; done
cd && exec env -i $kept LD_LIBRARY_PATH="$HOME" HOST="$host" /bin/bash --norc -c "$command"
"""


def install_local_ssh(box):
    directory = box.path.parent / "bin"
    directory.mkdir()
    for name in "ssh", "pdsh":
        (directory / name).write_text(SSH)
        (directory / name).chmod(0o755)
    box.env["PATH"] = f"{directory}:{box.env['PATH']}"
