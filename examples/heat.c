// Heat spreads along a rod that is shared out among the ranks. An ordinary MPI program: it knows
// nothing of checkpoints.
//
//     mpicc -O2 -o heat examples/heat.c
//     belay run -n 2 --every 1s -- ./heat
#include <mpi.h>
#include <stdio.h>
#include <string.h>

enum { CELLS = 20000, REPORTS = 10, STEPS_A_REPORT = 60000 };

// Each rank's cells, with a copy of its neighbour's nearest cell at either end.
static double rod[CELLS + 2], next[CELLS + 2];

static void step(int left, int right) {
    MPI_Sendrecv(&rod[1], 1, MPI_DOUBLE, left, 0, &rod[CELLS + 1], 1, MPI_DOUBLE, right, 0,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Sendrecv(&rod[CELLS], 1, MPI_DOUBLE, right, 0, &rod[0], 1, MPI_DOUBLE, left, 0,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    for (int cell = 1; cell <= CELLS; cell++)
        next[cell] = rod[cell] + 0.4 * (rod[cell - 1] - 2 * rod[cell] + rod[cell + 1]);
    memcpy(&rod[1], &next[1], CELLS * sizeof *rod);
}

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    int left = rank > 0 ? rank - 1 : MPI_PROC_NULL;
    int right = rank < ranks - 1 ? rank + 1 : MPI_PROC_NULL;
    for (int cell = 0; cell < CELLS + 2; cell++)
        rod[cell] = rank == 0 ? 100 : 20;

    for (int report = 1; report <= REPORTS; report++) {
        for (int count = 0; count < STEPS_A_REPORT; count++)
            step(left, right);
        if (rank == 0) {
            printf("step %6d: %.12f degrees near the joint\n", report * STEPS_A_REPORT,
                   rod[CELLS - 100]);
            fflush(stdout);
        }
    }
    return MPI_Finalize();
}
