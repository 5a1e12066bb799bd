from fixtures import (  # noqa: F401
    box,
    clean_process,
    more_ports,
    port,
    small_cgroup,
    tmp_path,
    two_ports,
    unshare,
)
