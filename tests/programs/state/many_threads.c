// More threads than any fixed table would hold.
#include "state.h"

enum { THREADS = 256 };
static pthread_barrier_t everyone;
static _Thread_local void *volatile mine;

static void *wait_twice(void *number) {
    mine = number;
    pthread_barrier_wait(&everyone);
    pthread_barrier_wait(&everyone);
    return mine;
}

int main(void) {
    start_threaded(MPI_THREAD_FUNNELED);
    pthread_barrier_init(&everyone, NULL, THREADS + 1);
    pthread_t threads[THREADS];
    for (long number = 0; number < THREADS; number++)
        threads[number] = spawn(wait_twice, (void *)number);
    pthread_barrier_wait(&everyone);
    be_restored();
    pthread_barrier_wait(&everyone);
    for (long number = 0; number < THREADS; number++)
        CHECK(join(threads[number]) == (void *)number);
    return finish();
}
