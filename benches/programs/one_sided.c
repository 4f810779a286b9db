// one_sided [threads]: microseconds for one-sided calls of rank 0 on the window of rank 1, and for
// half a ping-pong before and after there is a window. Each is the least of several batches.
#include <mpi.h>
#include <stdio.h>
#include <string.h>

enum { LARGEST = 1 << 20, BATCHES = 9, STREAM = 64 };

static int rank;
static MPI_Win window;
static char buffer[LARGEST];

static void ping_pong(int bytes) {
    if (rank == 0)
        MPI_Send(buffer, bytes, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    else
        MPI_Recv(buffer, bytes, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == 0)
        MPI_Recv(buffer, bytes, MPI_BYTE, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    else
        MPI_Send(buffer, bytes, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
}

static void put(int bytes) {
    MPI_Put(buffer, bytes, MPI_BYTE, 1, 0, bytes, MPI_BYTE, window);
    MPI_Win_flush(1, window);
}

static void stream(int bytes) {
    for (int index = 0; index < STREAM; index++)
        MPI_Put(buffer, bytes, MPI_BYTE, 1, index * bytes, bytes, MPI_BYTE, window);
    MPI_Win_flush(1, window);
}

static void get(int bytes) {
    MPI_Get(buffer, bytes, MPI_BYTE, 1, 0, bytes, MPI_BYTE, window);
    MPI_Win_flush(1, window);
}

static void accumulate(int bytes) {
    MPI_Accumulate(buffer, bytes / 8, MPI_DOUBLE, 1, 0, bytes / 8, MPI_DOUBLE, MPI_SUM, window);
    MPI_Win_flush(1, window);
}

static void fetch_and_add(int bytes) {
    MPI_Fetch_and_op(buffer, buffer + bytes, MPI_LONG, 1, 0, MPI_SUM, window);
    MPI_Win_flush(1, window);
}

static void report(const char *name, void (*step)(int), int bytes, int parts) {
    int steps = 2000000 / (2000 + bytes) + 5;
    double least = 1e9;
    for (int batch = 0; batch < BATCHES && (rank == 0 || step == ping_pong); batch++) {
        double start = MPI_Wtime();
        for (int index = 0; index < steps; index++)
            step(bytes);
        double each = (MPI_Wtime() - start) / steps / parts;
        least = each < least ? each : least;
    }
    if (rank == 0)
        printf("%s %d: %.2f\n", name, bytes, 1e6 * least);
    MPI_Barrier(MPI_COMM_WORLD);
}

int main(int count, char **arguments) {
    static char exposed[LARGEST] __attribute__((aligned(64)));
    int provided;
    MPI_Init_thread(&count, &arguments, count > 1 ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE,
                    &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    memset(buffer, 0, LARGEST);
    memset(exposed, 0, LARGEST);
    report("ping-pong", ping_pong, 8, 2);
    MPI_Win_create(exposed, LARGEST, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_lock_all(0, window);
    report("put", put, 8, 1);
    report("put", put, 1 << 16, 1);
    report("put", put, LARGEST, 1);
    report("stream", stream, 8, STREAM);
    report("get", get, 8, 1);
    report("get", get, LARGEST, 1);
    report("fetch-and-add", fetch_and_add, 8, 1);
    report("accumulate", accumulate, 8, 1);
    report("accumulate", accumulate, 1 << 16, 1);
    MPI_Win_unlock_all(window);
    report("ping-pong beside a window", ping_pong, 8, 2);
    MPI_Win_free(&window);
    MPI_Finalize();
}
