"""Sums the ranks' numbers before and after the gate "restore"."""

import os
import time

from mpi4py import MPI

world = MPI.COMM_WORLD
assert not os.path.exists("no-fresh-start")
total = world.allreduce(world.rank + 1)
os.write(2, f"rank {world.rank} waits at gate restore\n".encode())
while not os.path.exists("gate-restore"):
    time.sleep(0.002)
total = world.allreduce(total)
if world.rank == 0:
    print("total", total)
