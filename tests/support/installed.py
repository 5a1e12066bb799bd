"""Using an installed Longboat, from Python and from C."""

import re

from fleets import fleet_script, sums

C_PROGRAM = r"""
#include <longboat/config.h>
#include <longboat/fleet.h>
#include <longboat/heartbeat.h>
#include <longboat/state.h>
#include <stdio.h>

int main(void)
{
    lb_fleet *fleet;
    uint64_t key = 5;
    float row = 2;
    if (lb_fleet_open(&fleet) ||
        lb_init_worker(fleet, "{\"tables\": [{\"id\": 0, \"dim\": 1, \"rule\": \"sum\"}]}") ||
        lb_push(fleet, 0, &key, 1, &row) || lb_push(fleet, 0, &key, 1, &row) ||
        lb_pull(fleet, 0, &key, 1, &row) || lb_stop(fleet))
        return puts(lb_last_error()), 1;
    lb_config *config;
    if (lb_config_open(&config, NULL) != LB_INVALID)
        return 1;
    lb_heartbeat(1);
    lb_fleet_close(fleet);
    return printf("%.2f", row) < 0;
}
"""


def run_python_fleet(box, environment, **options):
    worker = f"""
        assert sys.modules["longboat"].__file__.startswith("{environment}/")
        fleet.table(0).push([7], [[1, 2]])
        fleet.barrier_worker()
        assert fleet.table(0).pull([7]).tolist() == [[2, 4]]
    """
    script = fleet_script(box, {"tables": [sums()]}, worker)
    program = [environment / "bin/longboat"]
    box.run("run --server_num 2 --trainer_num 2", script, program=program, **options)


def files_under(root):
    return {path.name: path for path in root.rglob("*") if path.is_file()}


def build_c_program(box, installed, flags="", **env):
    """As a.out, which prints 4.00."""
    (box.path / "program.c").write_text(C_PROGRAM)
    line = "cc -std=c99 -Wall -Wpedantic -Werror program.c $(pkg-config --cflags --libs longboat)"
    env["PKG_CONFIG_PATH"] = installed["longboat.pc"].parent
    box.run("-c", f"{line} {flags}", program=["sh"], env=env)


def check_interface(box, installed):
    """Each header compiles alone, and the library exports just what they declare."""
    headers = [path for name, path in installed.items() if name.endswith(".h")]
    strictly = "-fsyntax-only -Wall -Wextra -Wpedantic -Werror"
    for compiler in "cc -x c -std=c11", "c++ -x c++ -std=c++11":
        box.run(f"{compiler} {strictly} -I", headers[0].parents[1], *headers, program=[])
    library = installed["liblongboat.so"]
    assert "soname: [liblongboat.so.0]" in box.run("-d", library, program=["readelf"]).out
    exported = box.run("-D --defined-only -j", library, program=["nm"]).out.split()
    declared = re.findall(r"\b(lb_\w+)\(", "".join(path.read_text() for path in headers))
    assert sorted(exported) == sorted(set(declared))
