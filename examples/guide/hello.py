"""Prints the rank that the launcher has given to this worker."""

import os

print(f"hello from rank {os.environ['RANK']} of {os.environ['WORLD_SIZE']}")
