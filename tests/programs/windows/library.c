// A library that makes a shared window, or with -DPROGRAM the program that calls it.
#include <mpi.h>
#include <stdio.h>

int count_sharers(MPI_Comm among);

#ifdef PROGRAM
int main(int count, char **arguments) {
    int rank;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm among = MPI_COMM_SELF;
    if (count == 1)
        MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &among);
    int sharers = count_sharers(among);
    if (rank == 0)
        printf("%d\n", sharers);
    MPI_Finalize();
}
#else
int count_sharers(MPI_Comm among) {
    int *own, *first, unit, size, sum = 0;
    MPI_Aint bytes;
    MPI_Win window;
    MPI_Comm_size(among, &size);
    MPI_Win_allocate_shared(sizeof *own, sizeof *own, MPI_INFO_NULL, among, &own, &window);
    MPI_Win_shared_query(window, 0, &bytes, &unit, &first);
    MPI_Win_fence(0, window);
    *own = 1;
    MPI_Win_fence(0, window);
    for (int other = 0; other < size; other++)
        sum += first[other];
    MPI_Win_free(&window);
    return sum;
}
#endif
