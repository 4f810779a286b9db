// Sends messages in every way that MPI has, and checks every byte.
#include "testing.h"

#include <pthread.h>

#define WORLD MPI_COMM_WORLD
#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

// On both sides of each limit between the provider's classes of message.
static const int sizes[] = {0,     1,     8,      31,     32,     33,     256,     257,
                            1000,  4096,  4097,   8192,   8193,   16385,  32768,   32769,
                            65536, 65537, 100003, 131072, 131073, 262145, 1048577, 4194319};
enum { LARGEST = 4194319, GUARD = 0x5a };

static int next, previous, round_number;
static unsigned char *outgoing, *incoming;

static unsigned char byte_of(int seed, int index) {
    return (unsigned)(seed * 131 + round_number * 17 + index) * 2654435761u >> 24;
}

static void fill(unsigned char *bytes, int length, int seed) {
    for (int index = 0; index < length; index++)
        bytes[index] = byte_of(seed, index);
}

static int holds(const unsigned char *bytes, int length, int seed) {
    for (int index = 0; index < length; index++)
        if (bytes[index] != byte_of(seed, index))
            return 0;
    return 1;
}

static int length_of(const MPI_Status *status) {
    int length;
    MPI_Get_count(status, MPI_BYTE, &length);
    return length;
}

static void every_size(int to, int from, int receive_first) {
    for (int index = 0; index < COUNT(sizes); index++) {
        int size = sizes[index];
        unsigned char *source = outgoing + index % 7, *target = incoming + 1 + index % 5;
        MPI_Request send, receive;
        MPI_Status status;
        fill(source, size, rank + index);
        target[-1] = target[size] = GUARD;
        if (receive_first) {
            MPI_Irecv(target, size + 9, MPI_BYTE, from, index, WORLD, &receive);
            MPI_Barrier(WORLD);
            MPI_Isend(source, size, MPI_BYTE, to, index, WORLD, &send);
        } else {
            MPI_Isend(source, size, MPI_BYTE, to, index, WORLD, &send);
            MPI_Barrier(WORLD);
            MPI_Irecv(target, size + 9, MPI_BYTE, MPI_ANY_SOURCE, index, WORLD, &receive);
        }
        MPI_Wait(&send, MPI_STATUS_IGNORE);
        memset(source, 0, size);
        MPI_Wait(&receive, &status);
        CHECK(status.MPI_SOURCE == from && status.MPI_TAG == index && length_of(&status) == size);
        CHECK(holds(target, size, from + index) && target[-1] == GUARD && target[size] == GUARD);
    }
}

// One way at a time, so that the sender is free to copy its half of a long message.
static void ping_pong(void) {
    int partner = rank ^ 1;
    for (int index = 0; index < 2 * COUNT(sizes) && partner < ranks; index++) {
        int size = sizes[index / 2];
        if (index % 2 == rank % 2) {
            fill(outgoing, size, index);
            (index % 3 ? MPI_Send : MPI_Ssend)(outgoing, size, MPI_BYTE, partner, 0, WORLD);
        } else {
            MPI_Recv(incoming, size, MPI_BYTE, partner, 0, WORLD, MPI_STATUS_IGNORE);
            CHECK(holds(incoming, size, index));
        }
    }
}

// Far more than the link holds, of mixed sizes. The last is received first, and the rest in order.
static void flood(void) {
    enum { MESSAGES = 1500 };
    static MPI_Request sends[MESSAGES];
    static const int lengths[] = {4, 20, 200, 3000, 20000, 7, 150000};
    fill(outgoing, MESSAGES + 150000, rank);
    for (int index = 0; index < MESSAGES; index++)
        MPI_Isend(outgoing + index, lengths[index % COUNT(lengths)], MPI_BYTE, next, index, WORLD,
                  &sends[index]);
    for (int turn = 0; turn < MESSAGES; turn++) {
        int index = (turn + MESSAGES - 1) % MESSAGES, length = lengths[index % COUNT(lengths)];
        MPI_Status status;
        MPI_Recv(incoming, LARGEST, MPI_BYTE, previous, turn ? MPI_ANY_TAG : index, WORLD, &status);
        CHECK(status.MPI_TAG == index && length_of(&status) == length);
        CHECK(incoming[0] == byte_of(previous, index));
        CHECK(incoming[length - 1] == byte_of(previous, index + length - 1));
    }
    for (int index = 0; index < MESSAGES; index++)
        MPI_Wait(&sends[index], MPI_STATUS_IGNORE);
}

static void probes(void) {
    for (int index = 0; index < COUNT(sizes); index += 3) {
        int size = sizes[index], found = 0;
        MPI_Request first, second;
        MPI_Message message;
        MPI_Status status;
        MPI_Iprobe(MPI_ANY_SOURCE, 999, WORLD, &found, &status);
        CHECK(!found);
        fill(outgoing, size, rank);
        MPI_Isend(outgoing, size, MPI_BYTE, next, 5, WORLD, &first);
        MPI_Isend(&index, 1, MPI_INT, next, 5, WORLD, &second);
        MPI_Probe(previous, MPI_ANY_TAG, WORLD, &status);
        CHECK(status.MPI_SOURCE == previous && status.MPI_TAG == 5 && length_of(&status) == size);
        while (!found)
            MPI_Improbe(previous, 5, WORLD, &found, &message, &status);
        // The claimed message is hidden, so this takes the one behind it.
        MPI_Recv(&found, 1, MPI_INT, previous, 5, WORLD, MPI_STATUS_IGNORE);
        MPI_Mrecv(incoming, size, MPI_BYTE, &message, &status);
        CHECK(found == index && length_of(&status) == size && holds(incoming, size, previous));
        MPI_Wait(&first, MPI_STATUS_IGNORE);
        MPI_Wait(&second, MPI_STATUS_IGNORE);
    }
}

static void cancellation(void) {
    int withdrawn = -1, kept = -1, was_cancelled;
    MPI_Request request;
    MPI_Status status;
    MPI_Irecv(&withdrawn, 1, MPI_INT, previous, 6, WORLD, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &was_cancelled);
    MPI_Barrier(WORLD);
    MPI_Sendrecv(&rank, 1, MPI_INT, next, 6, &kept, 1, MPI_INT, previous, 6, WORLD, &status);
    CHECK(was_cancelled && withdrawn == -1 && kept == previous);
}

static void truncation(void) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int index = 2; index < COUNT(sizes); index += 3) {
        int size = sizes[index], room = size / 2, class;
        MPI_Request send;
        fill(outgoing, size, rank);
        incoming[room] = GUARD;
        MPI_Isend(outgoing, size, MPI_BYTE, next, 7, WORLD, &send);
        MPI_Status status;
        MPI_Error_class(MPI_Recv(incoming, room, MPI_BYTE, previous, 7, WORLD, &status), &class);
        CHECK(class == MPI_ERR_TRUNCATE && incoming[room] == GUARD);
        MPI_Wait(&send, MPI_STATUS_IGNORE);
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

static void scattered_buffers(void) {
    for (int block = 3; block < LARGEST / 8; block *= 20) {
        MPI_Datatype gapped;
        MPI_Type_vector(3, block, 2 * block, MPI_BYTE, &gapped);
        MPI_Type_commit(&gapped);
        fill(outgoing, 6 * block, rank);
        memset(incoming, GUARD, 6 * block);
        MPI_Sendrecv(outgoing, 1, gapped, next, 8, incoming, 1, gapped, previous, 8, WORLD,
                     MPI_STATUS_IGNORE);
        for (int index = 0; index < 6 * block; index++)
            CHECK(incoming[index] == (index / block % 2 ? GUARD : byte_of(previous, index)));
        MPI_Type_free(&gapped);
    }
}

static void collectives(void) {
    int sum, share = LARGEST / 8 / ranks;
    MPI_Request request;
    MPI_Iallreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, WORLD, &request);
    for (int other = 0; other < ranks; other++)
        fill(outgoing + other * share, share, rank * ranks + other);
    MPI_Alltoall(outgoing, share, MPI_BYTE, incoming, share, MPI_BYTE, WORLD);
    for (int other = 0; other < ranks; other++)
        CHECK(holds(incoming + other * share, share, other * ranks + rank));
    for (int is_done = 0; !is_done;)
        MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
    CHECK(sum == ranks * (ranks - 1) / 2);
}

static void *converse(void *argument) {
    int tag = 100 + *(int *)argument;
    unsigned char *mine = malloc(2 * 150000), *theirs = mine + 150000;
    for (int size = 1; size < 150000; size *= 7) {
        fill(mine, size, rank + tag);
        MPI_Sendrecv(mine, size, MPI_BYTE, next, tag, theirs, size, MPI_BYTE, previous, tag, WORLD,
                     MPI_STATUS_IGNORE);
        CHECK(holds(theirs, size, previous + tag));
    }
    free(mine);
    return NULL;
}

static void threads(void) {
    pthread_t threads[3];
    int numbers[] = {0, 1, 2};
    for (int index = 0; index < COUNT(threads); index++)
        CHECK(pthread_create(&threads[index], NULL, converse, &numbers[index]) == 0);
    for (int index = 0; index < COUNT(threads); index++)
        pthread_join(threads[index], NULL);
}

int main(int count, char **arguments) {
    int gates = count > 1 ? atoi(arguments[1]) : 0;
    start_threaded(MPI_THREAD_MULTIPLE);
    next = (rank + 1) % ranks;
    previous = (rank + ranks - 1) % ranks;
    outgoing = malloc(LARGEST + 64);
    incoming = malloc(LARGEST + 64);
    void (*steps[])(void) = {ping_pong,         flood,        probes, truncation, collectives,
                             scattered_buffers, cancellation, threads};
    for (int passed = 0, announced = -1; round_number == 0 || passed < gates; round_number++) {
        char name[16];
        snprintf(name, sizeof name, "%d", passed);
        if (gates && announced < passed)
            arrive(name);
        announced = passed;
        every_size(next, previous, 1);
        every_size(next, previous, 0);
        every_size(rank, rank, round_number % 2);
        for (int step = 0; step < COUNT(steps); step++) {
            MPI_Barrier(WORLD);
            steps[step]();
        }
        int may_pass = is_open(name);
        MPI_Bcast(&may_pass, 1, MPI_INT, 0, WORLD);
        passed += may_pass;
    }
    if (rank == 0)
        puts("all delivered");
    MPI_Finalize();
}
