// Long messages reach a waiting receiver while their sender stays outside MPI. The first is always
// copied directly; the others are asked for in fragments, which never come.
#include "testing.h"

enum { LENGTH = 1000003, ROUNDS = 3 };

static unsigned char bytes[LENGTH];

int main(void) {
    start();
    for (int round = 0; round < ROUNDS; round++) {
        MPI_Request request;
        for (int index = 0; index < LENGTH; index++)
            bytes[index] = rank == 0 ? index % 251 + round : 0;
        if (rank == 1)
            MPI_Irecv(bytes, LENGTH, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &request);
        MPI_Barrier(MPI_COMM_WORLD);
        if (rank == 0) {
            MPI_Isend(bytes, LENGTH, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &request);
            numbered_gate(round);
        }
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        for (int index = 0; index < LENGTH; index++)
            CHECK(bytes[index] == (unsigned char)(index % 251 + round));
        if (rank == 1)
            numbered_gate(round);
    }
    MPI_Finalize();
}
