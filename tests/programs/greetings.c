// Every rank sends to every other at once.
#include "testing.h"

int main(void) {
    start();
    int greetings[ranks];
    MPI_Request requests[2 * ranks];
    MPI_Status statuses[2 * ranks];
    gate("alone");
    for (int peer = 0; peer < ranks; peer++) {
        MPI_Isend(&rank, 1, MPI_INT, peer, 0, MPI_COMM_WORLD, &requests[2 * peer]);
        MPI_Irecv(&greetings[peer], 1, MPI_INT, peer, 0, MPI_COMM_WORLD, &requests[2 * peer + 1]);
    }
    MPI_Waitall(2 * ranks, requests, statuses);
    for (int peer = 0; peer < ranks; peer++)
        CHECK(greetings[peer] == peer);
    gate("greeted");
    MPI_Finalize();
}
