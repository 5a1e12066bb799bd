from fixtures import box, more_ports, ordinary_signals, port, two_ports  # noqa: F401
