// These locks record their owner's thread id, which a restore changes.
#include "state.h"

static pthread_mutex_t recursive = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static pthread_mutex_t checking = PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
static pthread_rwlock_t shared = PTHREAD_RWLOCK_INITIALIZER;

static void *contend(void *mutex) {
    CHECK(pthread_mutex_lock(mutex) == 0);
    CHECK(pthread_mutex_unlock(mutex) == 0);
    return NULL;
}

static void *intrude(void *unused) {
    CHECK(pthread_mutex_trylock(&recursive) == EBUSY);
    CHECK(pthread_mutex_unlock(&checking) == EPERM);
    return unused;
}

int main(void) {
    start_threaded(MPI_THREAD_FUNNELED);
    pthread_mutex_lock(&recursive);
    pthread_mutex_lock(&checking);
    pthread_rwlock_wrlock(&shared);
    pthread_t contender = spawn(contend, &checking);
    be_restored();
    join(spawn(intrude, NULL));
    CHECK(pthread_mutex_trylock(&recursive) == 0);
    CHECK(pthread_mutex_unlock(&recursive) == 0 && pthread_mutex_unlock(&recursive) == 0);
    CHECK(pthread_mutex_lock(&checking) == EDEADLK);
    CHECK(pthread_mutex_unlock(&checking) == 0);
    CHECK(pthread_rwlock_unlock(&shared) == 0 && pthread_rwlock_trywrlock(&shared) == 0);
    join(contender);
    return finish();
}
