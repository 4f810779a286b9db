// A profiling tool: a shared library that wraps MPI_Init_thread and MPI_Finalize.
#include <mpi.h>
#include <stdio.h>

static int saw_init;

int MPI_Init_thread(int *argc, char ***argv, int required, int *provided) {
    saw_init = 1;
    return PMPI_Init_thread(argc, argv, required, provided);
}

int MPI_Finalize(void) {
    int total;
    PMPI_Allreduce(&saw_init, &total, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    fprintf(stderr, "the tool saw %d ranks start\n", total);
    return PMPI_Finalize();
}
