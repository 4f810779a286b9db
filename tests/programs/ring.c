// ring LAPS GATES: passes a counter around the ranks, each of which adds one. After every LAPS laps
// rank 0 prints it and all wait at the next of the gates "0", "1", ... with a message in flight.
#include "testing.h"

int main(int argc, char **argv) {
    start();
    CHECK(argc == 3);
    int laps = atoi(argv[1]), gates = atoi(argv[2]);
    int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    long counter = 0;
    for (int stage = 0; stage <= gates; stage++) {
        for (int lap = 0; lap < laps; lap++) {
            if (rank != 0)
                MPI_Recv(&counter, 1, MPI_LONG, previous, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            counter++;
            MPI_Send(&counter, 1, MPI_LONG, next, 0, MPI_COMM_WORLD);
            if (rank == 0)
                MPI_Recv(&counter, 1, MPI_LONG, previous, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        }
        if (rank == 0)
            printf("stage %d: %ld\n", stage, counter);

        int received;
        MPI_Request request;
        MPI_Isend(&stage, 1, MPI_INT, next, 1, MPI_COMM_WORLD, &request);
        if (stage < gates)
            numbered_gate(stage);
        MPI_Recv(&received, 1, MPI_INT, previous, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(received == stage);
    }
    MPI_Finalize();
}
