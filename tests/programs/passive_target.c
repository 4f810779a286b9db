// Rank 0 reads and writes the window of rank 1, which makes no MPI call until that is done.
#include "testing.h"

enum { LENGTH = 100000 };

int main(void) {
    static long values[LENGTH];
    long *memory, one = 1;
    MPI_Win window;
    start_threaded(MPI_THREAD_MULTIPLE);
    MPI_Win_allocate(sizeof values + sizeof one, sizeof one, MPI_INFO_NULL, MPI_COMM_WORLD, &memory,
                     &window);
    for (int index = 0; index <= LENGTH; index++)
        memory[index] = index;
    MPI_Win_lock_all(0, window);
    // An MPI may put off asking for the lock until the first access.
    MPI_Get(values, 1, MPI_LONG, 1 - rank, 0, 1, MPI_LONG, window);
    MPI_Win_flush_all(window);
    MPI_Barrier(MPI_COMM_WORLD);
    gate("locked");
    if (rank == 0) {
        MPI_Get(values, LENGTH, MPI_LONG, 1, 1, LENGTH, MPI_LONG, window);
        MPI_Win_flush(1, window);
        CHECK(values[0] == 1 && values[LENGTH - 1] == LENGTH);
        MPI_Put(&one, 1, MPI_LONG, 1, 0, 1, MPI_LONG, window);
        MPI_Win_flush(1, window);
    } else {
        while (*(volatile long *)memory != 1)
            usleep(1000);
    }
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    MPI_Finalize();
}
