// campaign: mixes messages of every size, collectives and an appended log, checking all that it
// receives. It ends once the gate "end" is open and it has written as many lines as that file says.
// Its output and logs depend only on the number of lines.
#include "testing.h"

#include <stdint.h>

enum { LONGEST = 1 << 17, BALLAST = 1 << 20, STEPS_A_LINE = 16 };
static const int lengths[] = {1, 3, 40, 700, 5000, LONGEST};
static uint64_t outgoing[LONGEST], incoming[LONGEST];
// Makes images take long enough to write for kills to land in the middle.
static uint64_t ballast[BALLAST];

static uint64_t word(long step, int sender, int index) {
    return (step * 1000003 + sender * 1009 + index + 1) * 0x9e3779b97f4a7c15u;
}

static void fill(long step, int sender, int length) {
    for (int index = 0; index < length; index++)
        outgoing[index] = word(step, sender, index);
}

static void verify(const uint64_t *words, long step, int sender, int length) {
    for (int index = 0; index < length; index++)
        CHECK(words[index] == word(step, sender, index));
}

// Any tag is accepted, so a message that is lost, repeated or overtaken shows.
static void exchange(long step, int length) {
    int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks, count;
    MPI_Request request;
    MPI_Status status;
    fill(step, rank, length);
    (step % 5 ? MPI_Isend : MPI_Issend)(outgoing, length, MPI_UINT64_T, next, step % 1000,
                                        MPI_COMM_WORLD, &request);
    if (step % 7 == 0)
        MPI_Probe(previous, MPI_ANY_TAG, MPI_COMM_WORLD, &status);
    MPI_Recv(incoming, LONGEST, MPI_UINT64_T, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &status);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Get_count(&status, MPI_UINT64_T, &count);
    CHECK(status.MPI_SOURCE == previous && status.MPI_TAG == step % 1000 && count == length);
    verify(incoming, step, previous, length);
}

static void collect(long step, int length) {
    MPI_Comm group = MPI_COMM_WORLD;
    if (step % 11 == 0)
        MPI_Comm_dup(MPI_COMM_WORLD, &group);
    int root = step % ranks;
    fill(step, rank, length);
    MPI_Allreduce(outgoing, incoming, length, MPI_UINT64_T, MPI_BXOR, group);
    for (int sender = 0; sender < ranks; sender++)
        for (int index = 0; index < length; index++)
            incoming[index] ^= sender == root ? 0 : word(step, sender, index);
    verify(incoming, step, root, length);
    MPI_Bcast(outgoing, length, MPI_UINT64_T, root, group);
    verify(outgoing, step, root, length);
    if (group != MPI_COMM_WORLD)
        MPI_Comm_free(&group);
}

// The rank's own log stays open. The shared one is opened anew by each rank in turn.
static void record(FILE *own, long line) {
    fprintf(own, "line %ld\n", line);
    fflush(own);
    if (line % ranks == rank) {
        FILE *shared = fopen("shared.log", "a");
        CHECK(shared && fprintf(shared, "line %ld\n", line) > 0 && fclose(shared) == 0);
    }
    if (rank == 0)
        printf("line %ld\n", line);
}

int main(void) {
    start();
    char name[32];
    snprintf(name, sizeof name, "rank-%d.log", rank);
    FILE *own = fopen(name, "a");
    CHECK(own);
    for (int index = 0; index < BALLAST; index++)
        ballast[index] = word(0, rank, index);

    long line = 0, least_lines = -1;
    for (long step = 0; least_lines < 0 || line < least_lines; line++) {
        do {
            exchange(step, lengths[step % 6]);
            collect(step, lengths[step / 6 % 6]);
        } while (++step % STEPS_A_LINE);
        record(own, line);
        if (rank == 0 && least_lines < 0 && is_open("end")) {
            FILE *end = fopen(site_path("gate-", "end"), "r");
            CHECK(end && fscanf(end, "%ld", &least_lines) == 1 && fclose(end) == 0);
        }
        MPI_Bcast(&least_lines, 1, MPI_LONG, 0, MPI_COMM_WORLD);
        MPI_Barrier(MPI_COMM_WORLD);
    }
    verify(ballast, 0, rank, BALLAST);
    if (rank == 0)
        printf("%ld lines\n", line);
    CHECK(fclose(own) == 0);
    MPI_Finalize();
}
