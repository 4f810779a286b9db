"""Sums the ranks' numbers before the gate "restore", and through a window after it."""

import os
import time
from array import array

from mpi4py import MPI

world = MPI.COMM_WORLD
assert not os.path.exists("no-fresh-start")
window = MPI.Win.Allocate(8, comm=world)
window.Lock(world.rank)
window.Put(array("q", [0]), world.rank)
window.Unlock(world.rank)
window.Fence()
total = world.allreduce(world.rank + 1)
os.write(2, f"rank {world.rank} waits at gate restore\n".encode())
while not os.path.exists("gate-restore"):
    time.sleep(0.002)
window.Accumulate(array("q", [total]), 0)
window.Fence()
total = memoryview(window.tomemory()).cast("q")[0]
window.Free()
if world.rank == 0:
    print("total", total)
