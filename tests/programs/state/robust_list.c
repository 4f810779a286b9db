// The kernel releases a dead thread's robust mutexes, if it knows of the thread's list.
#include "state.h"

static pthread_mutex_t robust;
static atomic_int restored;

static void *end_holding(void *unused) {
    AWAIT(restored);
    CHECK(pthread_mutex_lock(&robust) == 0);
    return unused;
}

int main(void) {
    start_threaded(MPI_THREAD_FUNNELED);
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&robust, &attributes);
    pthread_t thread = spawn(end_holding, NULL);
    be_restored();
    restored = 1;
    join(thread);
    CHECK(pthread_mutex_trylock(&robust) == EOWNERDEAD);
    return finish();
}
