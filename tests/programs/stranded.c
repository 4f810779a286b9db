// Rank 0 sends and then stays out of MPI until rank 1 has it all, so the messages must travel
// alone. Rank 1 does not receive before the gate opens.
#include "testing.h"

// Together more than a new socket takes, and less than the provider does.
enum { SMALL_COUNT = 100, MEDIUM_COUNT = 3, MEDIUM_BYTES = 60000 };
static char medium[MEDIUM_BYTES];

static void send_round(int round) {
    for (int index = 0; index < MEDIUM_COUNT; index++)
        MPI_Send(memset(medium, index, MEDIUM_BYTES), MEDIUM_BYTES, MPI_BYTE, 1, round,
                 MPI_COMM_WORLD);
    for (int index = 0; index < SMALL_COUNT; index++)
        MPI_Send(&index, 1, MPI_INT, 1, round, MPI_COMM_WORLD);
}

static void receive_round(int round) {
    MPI_Status status;
    for (int index = 0; index < MEDIUM_COUNT; index++) {
        MPI_Recv(medium, MEDIUM_BYTES, MPI_BYTE, 0, round, MPI_COMM_WORLD, &status);
        CHECK(medium[0] == index && medium[MEDIUM_BYTES - 1] == index);
    }
    for (int index = 0, value; index < SMALL_COUNT; index++) {
        MPI_Recv(&value, 1, MPI_INT, 0, round, MPI_COMM_WORLD, &status);
        CHECK(value == index);
    }
}

// stranded ROUNDS
int main(int argc, char **argv) {
    start();
    CHECK(argc == 2);
    for (int round = 0; round < atoi(argv[1]); round++) {
        char name[32];
        snprintf(name, sizeof name, "done-%d", round);
        if (rank == 0)
            send_round(round);
        numbered_gate(round);
        if (rank == 1) {
            receive_round(round);
            printf("round %d arrived\n", round);
        }
        gate(name);
        // It carries the acknowledgement that empties the lane for the next round.
        MPI_Barrier(MPI_COMM_WORLD);
    }
    MPI_Finalize();
}
