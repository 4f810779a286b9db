// relax STEPS SWEEPS: every rank has the same work. In each step it sweeps its part of a rod, swaps
// the ends with its neighbours and joins a reduction. Rank 0 prints the seconds that the steps
// took.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { CELLS = 8192 };
static double rods[2][CELLS + 2];

int main(int argc, char **argv) {
    int rank, ranks, steps = atoi(argv[1]), sweeps = atoi(argv[2]);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    int left = (rank + ranks - 1) % ranks, right = (rank + 1) % ranks;
    double *old = rods[0], *new = rods[1], sum = 0;
    for (int cell = 0; cell < CELLS + 2; cell++)
        old[cell] = new[cell] = 1 + rank + cell % 7;

    MPI_Barrier(MPI_COMM_WORLD);
    double began = MPI_Wtime();
    for (int step = 0; step < steps; step++) {
        for (int sweep = 0; sweep < sweeps; sweep++) {
            for (int cell = 1; cell <= CELLS; cell++)
                new[cell] = 0.25 * (old[cell - 1] + old[cell + 1]) + 0.5 * old[cell];
            double *spare = old;
            old = new, new = spare;
        }
        MPI_Sendrecv(old + 1, 1, MPI_DOUBLE, left, 0, old + CELLS + 1, 1, MPI_DOUBLE, right, 0,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Sendrecv(old + CELLS, 1, MPI_DOUBLE, right, 1, old, 1, MPI_DOUBLE, left, 1,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Allreduce(old + 1, &sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    }
    if (rank == 0)
        printf("%f %f\n", MPI_Wtime() - began, sum);
    MPI_Finalize();
}
