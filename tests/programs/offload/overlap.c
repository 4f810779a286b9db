// Ranks 0 and 1 swap long messages while neither is inside MPI. Meanwhile all the others send to
// rank 2, which the test may have stopped.
#include "testing.h"

enum { LONG_BYTES = 12 << 20, SMALL_COUNT = 30, SLEEPER = 2 };
static unsigned char outgoing[LONG_BYTES], incoming[LONG_BYTES];

static unsigned char pattern(int round, int sender, int index) {
    return 1 + (round + sender + index / 1000) % 255;
}

// Looking into the buffer of a pending receive is not portable, but shows progress without a call.
static void swap(int round) {
    MPI_Request requests[2];
    MPI_Status statuses[2];
    for (int index = 0; index < LONG_BYTES; index++)
        outgoing[index] = pattern(round, rank, index), incoming[index] = 0;
    MPI_Irecv(incoming, LONG_BYTES, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, &requests[0]);
    // Rank 0's message is announced to a rank that computes, and rank 1's answered by one.
    if (rank == 1)
        MPI_Isend(outgoing, LONG_BYTES, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &requests[1]);
    numbered_gate(round);
    if (rank == 0)
        MPI_Isend(outgoing, LONG_BYTES, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &requests[1]);
    for (int index = 0; index < LONG_BYTES; index++)
        while (((volatile unsigned char *)incoming)[index] != pattern(round, 1 - rank, index))
            usleep(500);
    printf("round %d reached rank %d\n", round, rank);
    char name[32];
    snprintf(name, sizeof name, "done-%d", round);
    gate(name);
    MPI_Waitall(2, requests, statuses);
}

static void flood(void) {
    static int values[SMALL_COUNT];
    MPI_Request requests[SMALL_COUNT];
    MPI_Status statuses[SMALL_COUNT];
    for (int index = 0; index < SMALL_COUNT; index++) {
        values[index] = index;
        MPI_Isend(&values[index], 1, MPI_INT, SLEEPER, 1, MPI_COMM_WORLD, &requests[index]);
        // So that each takes a buffer of its own.
        usleep(300);
    }
    printf("rank %d has sent\n", rank);
    MPI_Waitall(SMALL_COUNT, requests, statuses);
}

static void take_floods(void) {
    MPI_Status status;
    for (int sender = SLEEPER + 1; sender < ranks; sender++)
        for (int index = 0, value; index < SMALL_COUNT; index++) {
            MPI_Recv(&value, 1, MPI_INT, sender, 1, MPI_COMM_WORLD, &status);
            CHECK(value == index);
        }
}

// overlap ROUNDS
int main(int argc, char **argv) {
    start();
    CHECK(argc == 2);
    MPI_Status status;
    for (int other = 0; other < ranks; other++)
        MPI_Sendrecv(NULL, 0, MPI_INT, other, 2, NULL, 0, MPI_INT, other, 2, MPI_COMM_WORLD,
                     &status);
    gate("connected");
    if (rank < SLEEPER)
        for (int round = 0; round < atoi(argv[1]); round++)
            swap(round);
    else if (rank == SLEEPER)
        take_floods();
    else
        flood();
    MPI_Finalize();
}
