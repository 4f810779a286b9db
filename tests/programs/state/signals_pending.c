// Blocked signals stay blocked, and pending ones keep their order and values.
#include "state.h"

static int take(int signal, siginfo_t *info) {
    sigset_t set = only(signal);
    return sigtimedwait(&set, info, &(struct timespec){0}) == signal;
}

int main(void) {
    // Before MPI starts its threads, so that they block these too.
    sigset_t set = only(SIGUSR1);
    sigaddset(&set, SIGRTMIN + 2);
    pthread_sigmask(SIG_BLOCK, &set, NULL);
    start();
    raise(SIGUSR1);
    for (int value = 1; value <= 3; value++)
        sigqueue(getpid(), SIGRTMIN + 2, (union sigval){.sival_int = value});
    be_restored();
    pthread_sigmask(SIG_BLOCK, NULL, &set);
    CHECK(sigismember(&set, SIGUSR1) && !sigismember(&set, SIGURG));
    siginfo_t info;
    CHECK(take(SIGUSR1, &info) && !take(SIGUSR1, &info));
    for (int value = 1; value <= 3; value++)
        CHECK(take(SIGRTMIN + 2, &info) && info.si_value.sival_int == value);
    CHECK(!take(SIGRTMIN + 2, &info));
    return finish();
}
