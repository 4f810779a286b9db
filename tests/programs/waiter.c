// Every rank but the first waits inside MPI until the gate opens.
#include "testing.h"

int main(void) {
    start();
    gate("ready");
    if (rank == 0)
        gate("release");
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
}
