"""Longboat starts distributed training jobs and keeps them alive. See `python -m longboat -h`."""
