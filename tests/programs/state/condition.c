// Threads that wait on a condition variable, with and without a deadline.
#include "state.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static int restored;

static void *wait_untimed(void *unused) {
    pthread_mutex_lock(&lock);
    while (!restored)
        CHECK(pthread_cond_wait(&changed, &lock) == 0);
    pthread_mutex_unlock(&lock);
    return unused;
}

// Returns whether the wait timed out, which it may not do early.
static int wait_a_second(clockid_t clock) {
    struct timespec deadline = {.tv_sec = (time_t)seconds(clock) + 1};
    int result = pthread_cond_clockwait(&changed, &lock, clock, &deadline);
    CHECK(result == 0 || (result == ETIMEDOUT && seconds(clock) >= deadline.tv_sec));
    return result == ETIMEDOUT;
}

static void *wait_timed(void *clock) {
    pthread_mutex_lock(&lock);
    while (!wait_a_second((clockid_t)(long)clock) || !restored) {
    }
    pthread_mutex_unlock(&lock);
    return NULL;
}

int main(void) {
    start_threaded(MPI_THREAD_FUNNELED);
    pthread_t threads[] = {spawn(wait_untimed, NULL), spawn(wait_timed, (void *)CLOCK_REALTIME),
                           spawn(wait_timed, (void *)CLOCK_MONOTONIC)};
    be_restored();
    pthread_mutex_lock(&lock);
    restored = 1;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
    for (int index = 0; index < 3; index++)
        join(threads[index]);
    return finish();
}
