"""Prints how many ranks have written to a shared window."""

from mpi4py import MPI

node = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
window = MPI.Win.Allocate_shared(node.size if node.rank == 0 else 0, comm=node)
marks = memoryview(window.Shared_query(0)[0])
window.Fence()
marks[node.rank] = 1
window.Fence()
if MPI.COMM_WORLD.rank == 0:
    print(sum(marks))
window.Free()
