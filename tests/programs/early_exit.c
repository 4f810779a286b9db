// Rank 1 sends its result, finalises and exits while the other ranks still have work to do.
#include "testing.h"

int main(void) {
    start();
    int answer = rank == 1 ? 42 : 0;
    MPI_Bcast(&answer, 1, MPI_INT, 1, MPI_COMM_WORLD);
    gate("together");
    MPI_Finalize();
    if (rank == 1)
        return 0;
    gate("alone");
    printf("the answer is %d\n", answer);
}
