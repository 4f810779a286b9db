// Calls that hand the kernel an id which glibc or the program has cached.
#include "state.h"

static _Atomic pthread_t signalled;

static void note(int signal) {
    (void)signal;
    signalled = pthread_self();
}

static void *idle(void *unused) {
    for (;;)
        pause();
    return unused;
}

static void inspect(pthread_t thread) {
    pthread_attr_t attributes;
    cpu_set_t cpus;
    clockid_t clock;
    CHECK(pthread_getattr_np(thread, &attributes) == 0);
    CHECK(pthread_getaffinity_np(thread, sizeof cpus, &cpus) == 0);
    CHECK(pthread_setaffinity_np(thread, sizeof cpus, &cpus) == 0);
    CHECK(pthread_getcpuclockid(thread, &clock) == 0 && seconds(clock) >= 0);
    signalled = 0;
    CHECK(pthread_kill(thread, SIGUSR1) == 0);
    AWAIT(signalled);
    CHECK(signalled == thread);
}

int main(void) {
    start_threaded(MPI_THREAD_FUNNELED);
    signal(SIGUSR1, note);
    pthread_t thread = spawn(idle, NULL);
    pid_t cached = getpid();
    be_restored();
    inspect(thread);
    inspect(pthread_self());
    CHECK(getpid() == cached);
    signalled = 0;
    CHECK(kill(cached, SIGUSR1) == 0);
    AWAIT(signalled);
    signalled = 0;
    CHECK(raise(SIGUSR1) == 0 && signalled == pthread_self());
    CHECK(pthread_cancel(thread) == 0 && join(thread) == PTHREAD_CANCELED);
    return finish();
}
