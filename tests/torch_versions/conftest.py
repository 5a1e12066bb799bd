from fixtures import box, clean_process, more_ports, port, small_cgroup, tmp_path, two_ports  # noqa: F401
