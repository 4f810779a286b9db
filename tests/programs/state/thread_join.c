// Joins that span the snapshot: one begun before it, one after, one of a thread long gone.
#include "state.h"

static atomic_int restored;

static void *end_at_once(void *result) {
    return result;
}

static void *end_later(void *result) {
    AWAIT(restored);
    return result;
}

static void *join_meanwhile(void *result) {
    return join(spawn(end_later, result));
}

int main(void) {
    start_threaded(MPI_THREAD_FUNNELED);
    int results[4];
    pthread_t gone = spawn(end_at_once, &results[0]);
    pthread_t waiting = spawn(end_later, &results[1]);
    pthread_t joining = spawn(join_meanwhile, &results[2]);
    be_restored();
    restored = 1;
    CHECK(join(gone) == &results[0]);
    CHECK(join(waiting) == &results[1]);
    CHECK(join(joining) == &results[2]);
    CHECK(join(spawn(end_at_once, &results[3])) == &results[3]);
    return finish();
}
