// Ranks of a node write each other's parts of a shared window, and keep making new windows.
// Usage: neighbours MIB_A_RANK
#include "testing.h"

#include <stdatomic.h>
#include <stdint.h>

#define TICKS 20000
#define MESSAGE_WORDS 40000

static MPI_Comm node;
static int place, places;

static uint64_t pattern(uint64_t owner, uint64_t index) {
    return (owner + 1) * 0x9e3779b97f4a7c15u + index * 0xbf58476d1ce4e5b9u;
}

static void *part(MPI_Win window, int owner) {
    MPI_Aint bytes;
    int unit;
    void *start;
    MPI_Win_shared_query(window, (owner + places) % places, &bytes, &unit, &start);
    return start;
}

static MPI_Win allocate(size_t words) {
    MPI_Win window;
    uint64_t *own;
    MPI_Win_allocate_shared(words * 8, 8, MPI_INFO_NULL, node, &own, &window);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, window);
    return window;
}

static void release(MPI_Win window) {
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
}

static void meet(MPI_Win window) {
    MPI_Win_sync(window);
    MPI_Barrier(node);
    MPI_Win_sync(window);
}

// A kill would leave such a file behind.
static void check_that_nothing_in_dev_shm_is_mapped(void) {
    char line[1024];
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        CHECK(!strstr(line, "/dev/shm"));
    fclose(maps);
}

static void use_a_new_window(uint64_t round) {
    MPI_Win window = allocate(512);
    *(uint64_t *)part(window, place + 1) = pattern(place, round);
    meet(window);
    CHECK(*(uint64_t *)part(window, place) == pattern((place + places - 1) % places, round));
    release(window);
}

// Long messages between the windows of neighbours in the whole job.
static void pass_on(MPI_Win mail, uint64_t round) {
    uint64_t *out = part(mail, place), *in = out + MESSAGE_WORDS;
    int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    for (int index = 0; index < MESSAGE_WORDS; index++)
        out[index] = pattern(rank, round + index);
    MPI_Sendrecv(out, MESSAGE_WORDS, MPI_UINT64_T, next, 0, in, MESSAGE_WORDS, MPI_UINT64_T,
                 previous, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    for (int index = 0; index < MESSAGE_WORDS; index++)
        CHECK(in[index] == pattern(previous, round + index));
}

// In a window of the whole job, the MPI shares memory on a node and sends messages between nodes.
static void add_to_everyone(MPI_Win window, const uint64_t *total, uint64_t round) {
    uint64_t one = 1;
    MPI_Win_fence(0, window);
    for (int target = 0; target < ranks; target++)
        MPI_Accumulate(&one, 1, MPI_UINT64_T, target, 0, 1, MPI_UINT64_T, MPI_SUM, window);
    MPI_Win_fence(0, window);
    CHECK(*total == round * ranks);
}

// The shared counts match the private ones only if all were saved at the same moment.
static void churn(void) {
    MPI_Win counts = allocate(2), mail = allocate(2 * MESSAGE_WORDS);
    _Atomic uint64_t *shared = part(counts, 0);
    if (place == 0)
        shared[0] = shared[1] = 0;
    MPI_Win allocated, created;
    uint64_t *total, own_total = 0;
    MPI_Win_allocate(8, 8, MPI_INFO_NULL, MPI_COMM_WORLD, &total, &allocated);
    MPI_Win_create(&own_total, 8, 8, MPI_INFO_NULL, MPI_COMM_WORLD, &created);
    *total = 0;
    meet(counts);
    check_that_nothing_in_dev_shm_is_mapped();
    arrive("churning");
    for (uint64_t round = 1, one = 1, before, is_over = 0; !is_over; round++) {
        for (int tick = 0; tick < TICKS; tick++)
            shared[0]++;
        MPI_Fetch_and_op(&one, &before, MPI_UINT64_T, 0, 1, MPI_SUM, counts);
        MPI_Win_flush(0, counts);
        meet(counts);
        CHECK(shared[0] == round * places * TICKS && shared[1] == round * places);
        use_a_new_window(round);
        pass_on(mail, round);
        add_to_everyone(allocated, total, round);
        add_to_everyone(created, &own_total, round);
        is_over = is_open("churning");
        MPI_Bcast(&is_over, 1, MPI_UINT64_T, 0, MPI_COMM_WORLD);
        meet(counts);
    }
    MPI_Win_free(&created);
    MPI_Win_free(&allocated);
    release(mail);
    release(counts);
}

int main(int count, char **arguments) {
    CHECK(count > 0);
    start();
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_rank(node, &place);
    MPI_Comm_size(node, &places);
    size_t words = (size_t)atoi(arguments[1]) << 17;
    // The second half of each part is never touched, and so not saved.
    MPI_Win large = allocate(2 * words);
    uint64_t *next = part(large, place + 1), *own = part(large, place);
    for (size_t index = 0; index < words; index++)
        next[index] = pattern((place + 1) % places, index);
    meet(large);
    gate("filled");

    churn();
    for (size_t index = 0; index < words; index++)
        next[index] += 7;
    meet(large);
    for (size_t index = 0; index < words; index++)
        CHECK(own[index] == pattern(place, index) + 7);
    release(large);
    gate("freed");

    int leader = rank, leaders[ranks];
    MPI_Bcast(&leader, 1, MPI_INT, 0, node);
    MPI_Gather(&leader, 1, MPI_INT, leaders, 1, MPI_INT, 0, MPI_COMM_WORLD);
    for (int other = 0; rank == 0 && other < ranks; other++)
        printf("%d%c", leaders[other], other + 1 < ranks ? ' ' : '\n');
    MPI_Finalize();
}
