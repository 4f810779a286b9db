// Linked into each program of MPICH's test suite, so that one rank can be held part-way through,
// however short the test is. The compiler calls us at each *step*, a basic block of the test.
//
// The rank SUITE_VICTIM says how many steps it took. Given that number in SUITE_STEPS, it waits at
// gate 1 after a third of them and at gate 2 after two thirds, or at its end if that comes first.
#include "testing.h"

#include <limits.h>

enum { GATES = 2 };

static _Atomic int is_victim, gates_passed;
static long steps, expected_steps, next_stop = LONG_MAX;

static void aim(void) {
    int more = expected_steps > 0 && gates_passed < GATES;
    long stop = more ? expected_steps * (gates_passed + 1) / (GATES + 1) : LONG_MAX;
    __atomic_store_n(&next_stop, stop, __ATOMIC_RELEASE);
}

// Of several threads that come here at once, one waits and the others run on.
static void hold(void) {
    if (__atomic_exchange_n(&next_stop, LONG_MAX, __ATOMIC_ACQUIRE) == LONG_MAX)
        return;
    int test_errno = errno;
    numbered_gate(gates_passed + 1);
    gates_passed++;
    errno = test_errno;
    aim();
}

// Threads lose some of each other's steps, which is cheaper than counting exactly.
void __sanitizer_cov_trace_pc(void) {
    if (!is_victim)
        return;
    long step = __atomic_load_n(&steps, __ATOMIC_RELAXED) + 1;
    __atomic_store_n(&steps, step, __ATOMIC_RELAXED);
    if (step >= __atomic_load_n(&next_stop, __ATOMIC_RELAXED))
        hold();
}

static int began(int result) {
    const char *victim = getenv("SUITE_VICTIM"), *expected = getenv("SUITE_STEPS");
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    is_victim = victim && atoi(victim) == rank;
    if (is_victim && expected) {
        expected_steps = atol(expected);
        aim();
    }
    return result;
}

int __real_MPI_Init(int *, char ***);
int __wrap_MPI_Init(int *count, char ***arguments) {
    return began(__real_MPI_Init(count, arguments));
}

int __real_MPI_Init_thread(int *, char ***, int, int *);
int __wrap_MPI_Init_thread(int *count, char ***arguments, int required, int *provided) {
    return began(__real_MPI_Init_thread(count, arguments, required, provided));
}

// It sums the ranks' errors, so no result can be printed while the victim waits here.
void __real_MTest_Finalize(int);
void __wrap_MTest_Finalize(int errors) {
    // Another thread may be the one at a gate.
    for (; expected_steps > 0 && gates_passed < GATES; usleep(1000))
        hold();
    if (is_victim)
        fprintf(stderr, "rank %d took steps: %ld\n", rank, steps + 1);
    is_victim = 0;
    __real_MTest_Finalize(errors);
}

// MPI_UNIVERSE_SIZE leaves no room to spawn, which would let most such tests pass without trying.
int __wrap_MTestSpawnPossible(int *possible) {
    *possible = 1;
    return 0;
}
