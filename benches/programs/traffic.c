// Times patterns of messages on request. Each rank reads lines of `PATTERN BYTES FRESH` from the
// socket `orders` and answers each with microseconds. In between it sleeps, so the jobs of several
// transports can take turns within milliseconds.
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "median.h"
#include "testing.h"

enum {
    MOST_WINDOW = 64,
    REUSED_WINDOW_BYTES = 16 << 20,
    FRESH_WINDOW_BYTES = 4 << 20,
    // Writing a smaller buffer takes less time than a barrier varies by, so it is timed too.
    LEAST_UNTIMED_WRITE = 4 << 10,
    // A batch moves about this much, with each message counted as a little more than it is.
    BATCH_BYTES = 8 << 20,
    MESSAGE_WEIGHT = 4 << 10,
    BATCHES = 3,
    LEAST_WITH_ONE_BATCH = 16 << 20,
    LEAST_WITHOUT_WARM_UP = 64 << 20,
    PAGE = 4096,
};

static char *outgoing, *incoming;
static size_t size, stride;
static int window;
static atomic_long *lines;

static void pingpong(void) {
    if (rank == 0)
        MPI_Send(outgoing, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    MPI_Recv(incoming, size, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == 1)
        MPI_Send(outgoing, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
}

static void exchange_window(int sends, int receives) {
    MPI_Request requests[2 * MOST_WINDOW], *next = requests;
    MPI_Status statuses[2 * MOST_WINDOW];
    for (int index = 0; receives && index < window; index++)
        MPI_Irecv(incoming + index * stride, size, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, next++);
    for (int index = 0; sends && index < window; index++)
        MPI_Isend(outgoing + index * stride, size, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, next++);
    MPI_Waitall(next - requests, requests, statuses);
}

static void stream(void) {
    exchange_window(rank == 0, rank == 1);
    if (rank == 0)
        MPI_Recv(NULL, 0, MPI_BYTE, 1, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    else
        MPI_Send(NULL, 0, MPI_BYTE, 0, 1, MPI_COMM_WORLD);
}

static void both_ways(void) {
    exchange_window(1, 1);
}

static void allreduce(void) {
    MPI_Allreduce(outgoing, incoming, size / sizeof(float), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

// Without the barrier the root would run ahead, and this would be a stream.
static void broadcast(void) {
    MPI_Bcast(rank == 0 ? outgoing : incoming, size, MPI_BYTE, 0, MPI_COMM_WORLD);
    MPI_Barrier(MPI_COMM_WORLD);
}

static void alltoall(void) {
    int each = size / ranks;
    MPI_Alltoall(outgoing, each, MPI_BYTE, incoming, each, MPI_BYTE, MPI_COMM_WORLD);
}

// The least that a message can take: one cache line each way, without MPI.
static void cache_line(void) {
    static long trip;
    atomic_long *mine = lines + rank * 64, *theirs = lines + (1 - rank) * 64;
    trip++;
    if (rank == 0)
        atomic_store_explicit(mine, trip, memory_order_release);
    while (atomic_load_explicit(theirs, memory_order_acquire) != trip)
        ;
    if (rank == 1)
        atomic_store_explicit(mine, trip, memory_order_release);
}

// The least that a ping-pong can take: each core copies half of each message, in its own memory.
static void copy_halves(void) {
    memcpy(incoming, outgoing, size / 2);
    memcpy(incoming + size / 2, outgoing + size / 2, size / 2);
}

static const struct pattern {
    const char *name;
    void (*step)(void);
    // In one step, or zero for a window of them.
    int messages;
    // The ranks from this one up end with a peer's bytes in `incoming`.
    int first_receiver;
} PATTERNS[] = {
    {"pingpong", pingpong, 2, 0},     {"stream", stream, 0, 1},
    {"both-ways", both_ways, 0, 0},   {"allreduce", allreduce, 1, INT_MAX},
    {"broadcast", broadcast, 1, 1},   {"alltoall", alltoall, 1, 0},
    {"cache-line", cache_line, 2, 2}, {"memcpy", copy_halves, 2, 2},
};

static size_t clamp(size_t value, size_t least, size_t most) {
    return value < least ? least : value > most ? most : value;
}

static void reserve(size_t bytes) {
    static size_t reserved;
    if (bytes <= reserved)
        return;
    free(outgoing);
    free(incoming);
    reserved = bytes;
    CHECK((outgoing = valloc(bytes)) && (incoming = valloc(bytes)));
    memset(outgoing, 1, bytes);
    memset(incoming, 1, bytes);
}

// Four of these bytes make an ordinary float.
static char mark(int step) {
    return 0x40 + step % 2;
}

// Ordinary stores leave the lines dirty in this core's cache, as computing does; `memset` may not.
static void write_afresh(size_t bytes, int step) {
    typedef long pair __attribute__((vector_size(16)));
    long word = mark(step) * 0x0101010101010101;
    for (size_t index = 0; index * sizeof(pair) < bytes; index++)
        ((volatile pair *)outgoing)[index] = (pair){word, word};
}

static double step_seconds(const struct pattern *pattern, int is_fresh, size_t span, int steps) {
    int times_writing = !is_fresh || size < LEAST_UNTIMED_WRITE;
    MPI_Barrier(MPI_COMM_WORLD);
    double began = MPI_Wtime(), total = 0;
    for (int step = steps - 1; step >= 0; step--) {
        if (is_fresh)
            write_afresh(span, step);
        if (!times_writing) {
            MPI_Barrier(MPI_COMM_WORLD);
            began = MPI_Wtime();
        }
        pattern->step();
        if (!times_writing || step == 0)
            total += MPI_Wtime() - began;
    }
    return total / steps;
}

static double message_seconds(const struct pattern *pattern, int is_fresh) {
    size_t window_bytes = is_fresh ? FRESH_WINDOW_BYTES : REUSED_WINDOW_BYTES;
    window = pattern->messages ? 1 : clamp(window_bytes / (size ? size : 1), 1, MOST_WINDOW);
    // As in the OSU benchmarks, a window of reused buffers is one buffer.
    stride = is_fresh ? size : 0;
    size_t span = size + (window - 1) * stride;
    reserve(span + PAGE);
    for (size_t at = 0; at < span; at += PAGE) {
        outgoing[at] = mark(0);
        incoming[at] = 0;
    }

    int messages = pattern->messages ? pattern->messages : window;
    int steps = clamp(BATCH_BYTES / (size + MESSAGE_WEIGHT) / messages, 1, BATCH_BYTES);
    int batches = size < LEAST_WITH_ONE_BATCH ? BATCHES : 1;
    double times[BATCHES];
    if (size < LEAST_WITHOUT_WARM_UP)
        step_seconds(pattern, is_fresh, span, steps);
    for (int batch = 0; batch < batches; batch++)
        times[batch] = step_seconds(pattern, is_fresh, span, steps);

    size_t delivered = pattern->step != alltoall ? span : is_fresh ? size / ranks * ranks : 0;
    for (size_t at = 0; rank >= pattern->first_receiver && at < delivered; at += PAGE)
        CHECK(incoming[at] == mark(0));
    return median(times, batches) / messages;
}

int main(void) {
    start();
    int file = open("lines", O_RDWR);
    lines = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    int orders = socket(AF_UNIX, SOCK_STREAM, 0);
    struct sockaddr_un address = {AF_UNIX, "orders"};
    CHECK(connect(orders, (struct sockaddr *)&address, sizeof address) == 0);
    FILE *input = fdopen(orders, "r");
    char name[16];
    int is_fresh;
    while (fscanf(input, "%15s %zu %d", name, &size, &is_fresh) == 3) {
        const struct pattern *pattern = PATTERNS;
        while (strcmp(pattern->name, name) != 0)
            CHECK(++pattern < PATTERNS + sizeof PATTERNS / sizeof *PATTERNS);
        CHECK(pattern->step != cache_line || lines != MAP_FAILED);
        double seconds = message_seconds(pattern, is_fresh);
        // A rank that slept now could leave another waiting for its answer.
        MPI_Barrier(MPI_COMM_WORLD);
        dprintf(orders, "%.5f\n", seconds * 1e6);
    }
    MPI_Finalize();
}
