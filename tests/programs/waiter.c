// Every rank but the first waits inside MPI until the gate opens.
#include "testing.h"

int main(void) {
    start();
    gate("ready");
    if (rank == 0)
        gate("release");
    MPI_Request request;
    MPI_Status status;
    MPI_Ibarrier(MPI_COMM_WORLD, &request);
    // The hardest wait to recognise: MPICH's is not on the stack.
    MPI_Waitall(1, &request, &status);
    MPI_Finalize();
}
