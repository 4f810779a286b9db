// one_sided [GATES]: every kind of window, epoch and one-sided call, round after round until GATES
// gates have been opened. Counters that all ranks add to must come out exact.
// With SINGLE in the environment it has no threads.
#include <pthread.h>
#include <stddef.h>

#include "testing.h"

#define WORLD MPI_COMM_WORLD
#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

// Around the limits of a tiny message, of a request and of a medium message.
static const int sizes[] = {1, 17, 4096, 4097, 70001, 600000};
enum { LARGEST = 600000, SUMS = 1500, THREADS = 2, REPEATS = 4 };

struct exposed {
    long tickets, swapped, locked, threaded;
    int ordered[2];
    double sums[SUMS];
    unsigned char bytes[LARGEST + 8];
};
#define AT(field) ((MPI_Aint)offsetof(struct exposed, field))

static int next, previous, round_number, thread_count;
static unsigned char outgoing[LARGEST], incoming[LARGEST];
static struct exposed *mine;
static MPI_Win window;
static long tickets_drawn;

// docs/one-sided.md lists the faults of its `rdma` component.
static int is_threaded_open_mpi_4(void) {
#if OMPI_MAJOR_VERSION == 4
    return thread_count > 0;
#else
    return 0;
#endif
}

static void fill(unsigned char *bytes, int size, int owner) {
    for (int index = 0; index < size; index++)
        bytes[index] = index % 251 + owner + round_number;
}

static int holds(const unsigned char *bytes, int size, int owner) {
    for (int index = 0; index < size; index++)
        if (bytes[index] != (unsigned char)(index % 251 + owner + round_number))
            return 0;
    return 1;
}

static void fences(void) {
    for (int index = 0; index < COUNT(sizes); index++) {
        int size = sizes[index], start = index;
        fill(outgoing, size, rank + index);
        mine->bytes[start + size] = 99;
        MPI_Win_fence(MPI_MODE_NOPRECEDE, window);
        MPI_Put(outgoing, size, MPI_BYTE, next, AT(bytes) + start, size, MPI_BYTE, window);
        MPI_Win_fence(0, window);
        CHECK(holds(mine->bytes + start, size, previous + index));
        CHECK(mine->bytes[start + size] == 99);
        MPI_Get(incoming, size, MPI_BYTE, next, AT(bytes) + start, size, MPI_BYTE, window);
        MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
        CHECK(holds(incoming, size, rank + index));
    }
}

static void post_and_start(void) {
    MPI_Group all, origin, target;
    MPI_Comm_group(WORLD, &all);
    MPI_Group_incl(all, 1, &previous, &origin);
    MPI_Group_incl(all, 1, &next, &target);
    fill(outgoing, 9000, rank + 7);
    MPI_Win_post(origin, 0, window);
    MPI_Win_start(target, 0, window);
    MPI_Put(outgoing, 9000, MPI_BYTE, next, AT(bytes), 9000, MPI_BYTE, window);
    MPI_Win_complete(window);
    MPI_Win_wait(window);
    CHECK(holds(mine->bytes, 9000, previous + 7));
    MPI_Group_free(&all);
    MPI_Group_free(&origin);
    MPI_Group_free(&target);
}

// Only the lock keeps this from losing counts.
static void exclusive_lock(void) {
    long value;
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
    MPI_Get(&value, 1, MPI_LONG, 0, AT(locked), 1, MPI_LONG, window);
    MPI_Win_flush(0, window);
    value++;
    MPI_Put(&value, 1, MPI_LONG, 0, AT(locked), 1, MPI_LONG, window);
    MPI_Win_unlock(0, window);
}

static void atomics(void) {
    long one = 1, ticket, seen = 0, expected, wanted;
    MPI_Win_lock_all(0, window);
    for (int repeat = 0; repeat < REPEATS; repeat++) {
        MPI_Fetch_and_op(&one, &ticket, MPI_LONG, 0, AT(tickets), MPI_SUM, window);
        MPI_Win_flush(0, window);
        tickets_drawn += ticket;
    }
    do {
        expected = seen;
        wanted = expected + 1;
        MPI_Compare_and_swap(&wanted, &expected, &seen, MPI_LONG, 0, AT(swapped), window);
        MPI_Win_flush(0, window);
    } while (seen != expected);
    MPI_Win_unlock_all(window);
}

static void accumulations(void) {
    static double addends[SUMS], before[SUMS];
    int first[] = {1, 2}, second[] = {round_number, -round_number}, last[2];
    for (int index = 0; index < SUMS; index++)
        addends[index] = index;
    MPI_Win_lock(MPI_LOCK_SHARED, next, 0, window);
    MPI_Accumulate(addends, SUMS, MPI_DOUBLE, next, AT(sums), SUMS, MPI_DOUBLE, MPI_SUM, window);
    MPI_Get_accumulate(addends, SUMS, MPI_DOUBLE, before, SUMS, MPI_DOUBLE, next, AT(sums), SUMS,
                       MPI_DOUBLE, MPI_SUM, window);
    // Accumulations from one origin are ordered.
    MPI_Accumulate(first, 2, MPI_INT, next, AT(ordered), 2, MPI_INT, MPI_REPLACE, window);
    MPI_Accumulate(second, 2, MPI_INT, next, AT(ordered), 2, MPI_INT, MPI_REPLACE, window);
    MPI_Get_accumulate(NULL, 0, MPI_INT, last, 2, MPI_INT, next, AT(ordered), 2, MPI_INT, MPI_NO_OP,
                       window);
    MPI_Win_unlock(next, window);
    for (int index = 0; index < SUMS; index++)
        CHECK(before[index] == (2.0 * round_number + 1) * index);
    CHECK(last[0] == round_number && last[1] == -round_number);
}

static void requests(void) {
    MPI_Request request;
    int value = round_number, before, size = 300000;
    fill(outgoing, size, rank + 9);
    MPI_Win_lock_all(0, window);
    MPI_Rput(outgoing, size, MPI_BYTE, next, AT(bytes), size, MPI_BYTE, window, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    memset(outgoing, 0, size);
    MPI_Win_flush(next, window);
    MPI_Rget(incoming, size, MPI_BYTE, next, AT(bytes), size, MPI_BYTE, window, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(holds(incoming, size, rank + 9));
    MPI_Raccumulate(&value, 1, MPI_INT, next, AT(ordered), 1, MPI_INT, MPI_SUM, window, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Rget_accumulate(&value, 1, MPI_INT, &before, 1, MPI_INT, next, AT(ordered), 1, MPI_INT,
                        MPI_MAX, window, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(before == 2 * round_number);
    MPI_Win_unlock_all(window);
}

static void derived_datatypes(void) {
    for (int block = 3; block < 20000; block *= 70) {
        MPI_Datatype gapped;
        MPI_Type_vector(3, block, 2 * block, MPI_BYTE, &gapped);
        MPI_Type_commit(&gapped);
        fill(outgoing, 6 * block, rank);
        memset(mine->bytes, 0, 6 * block);
        MPI_Win_fence(MPI_MODE_NOPRECEDE, window);
        MPI_Put(outgoing, 1, gapped, next, AT(bytes), 1, gapped, window);
        MPI_Win_fence(0, window);
        MPI_Get(incoming, 3 * block, MPI_BYTE, next, AT(bytes), 1, gapped, window);
        MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
        for (int index = 0; index < 3 * block; index++) {
            int spread = index + index / block * block;
            CHECK(incoming[index] == outgoing[spread] && mine->bytes[spread + block] == 0);
        }
        MPI_Type_free(&gapped);
    }
}

static void dynamic_window(void) {
    // Belay refuses this on the releases in which it would hang.
    if (is_threaded_open_mpi_4() && !getenv("INSIST"))
        return;
    MPI_Win dynamic;
    MPI_Aint here, there;
    int size = 50000;
    unsigned char *attached = malloc(size);
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &dynamic);
    MPI_Win_attach(dynamic, attached, size);
    MPI_Get_address(attached, &here);
    MPI_Sendrecv(&here, 1, MPI_AINT, previous, 0, &there, 1, MPI_AINT, next, 0, WORLD,
                 MPI_STATUS_IGNORE);
    fill(outgoing, size, rank + 11);
    MPI_Win_lock(MPI_LOCK_SHARED, next, 0, dynamic);
    MPI_Put(outgoing, size, MPI_BYTE, next, there, size, MPI_BYTE, dynamic);
    MPI_Win_unlock(next, dynamic);
    MPI_Barrier(WORLD);
    CHECK(holds(attached, size, previous + 11));
    MPI_Win_detach(dynamic, attached);
    MPI_Win_free(&dynamic);
    free(attached);
}

static void window_of_one(void) {
    MPI_Win own;
    long value = 5, factor = 2, wanted = 11, expected = 10, seen;
    MPI_Win_create(&value, sizeof value, 1, MPI_INFO_NULL, MPI_COMM_SELF, &own);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, own);
    MPI_Accumulate(&factor, 1, MPI_LONG, 0, 0, 1, MPI_LONG, MPI_PROD, own);
    if (is_threaded_open_mpi_4())
        MPI_Fetch_and_op(&wanted, &seen, MPI_LONG, 0, 0, MPI_REPLACE, own);
    else
        MPI_Compare_and_swap(&wanted, &expected, &seen, MPI_LONG, 0, 0, own);
    MPI_Win_unlock(0, own);
    MPI_Win_free(&own);
    CHECK(seen == 10 && value == 11);
}

static void *count_from_thread(void *unused) {
    long one = 1, before;
    MPI_Fetch_and_op(&one, &before, MPI_LONG, 0, AT(threaded), MPI_SUM, window);
    MPI_Win_flush(0, window);
    return unused;
}

static void threads(void) {
    pthread_t threads[THREADS];
    MPI_Win_lock_all(0, window);
    for (int index = 0; index < thread_count; index++)
        CHECK(pthread_create(&threads[index], NULL, count_from_thread, NULL) == 0);
    for (int index = 0; index < thread_count; index++)
        pthread_join(threads[index], NULL);
    MPI_Win_unlock_all(window);
}

static void check_counters(void) {
    long turns = (round_number + 1L) * ranks, tickets = turns * REPEATS, all_drawn;
    MPI_Allreduce(&tickets_drawn, &all_drawn, 1, MPI_LONG, MPI_SUM, WORLD);
    CHECK(all_drawn == tickets * (tickets - 1) / 2);
    if (rank == 0) {
        MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
        CHECK(mine->tickets == tickets && mine->swapped == turns && mine->locked == turns);
        CHECK(mine->threaded == turns * thread_count);
        MPI_Win_unlock(0, window);
    }
}

int main(int count, char **arguments) {
    int gates = count > 1 ? atoi(arguments[1]) : 0;
    thread_count = getenv("SINGLE") ? 0 : THREADS;
    start_threaded(thread_count ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE);
    next = (rank + 1) % ranks;
    previous = (rank + ranks - 1) % ranks;
    MPI_Win_allocate(sizeof *mine, 1, MPI_INFO_NULL, WORLD, &mine, &window);
    memset(mine, 0, sizeof *mine);
    void (*steps[])(void) = {fences,        post_and_start, exclusive_lock,    atomics,
                             accumulations, requests,       derived_datatypes, dynamic_window,
                             window_of_one, threads,        check_counters};
    for (int passed = 0, announced = -1; round_number < 2 || passed < gates; round_number++) {
        char name[16];
        snprintf(name, sizeof name, "%d", passed);
        if (gates && announced < passed)
            arrive(name);
        announced = passed;
        for (int step = 0; step < COUNT(steps); step++) {
            MPI_Barrier(WORLD);
            steps[step]();
        }
        int may_pass = is_open(name);
        MPI_Bcast(&may_pass, 1, MPI_INT, 0, WORLD);
        passed += may_pass;
    }
    MPI_Win_free(&window);
    if (rank == 0)
        puts("all delivered");
    MPI_Finalize();
}
