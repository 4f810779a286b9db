// A program that blocks, ignores and waits for every signal can still be snapshotted.
#include "state.h"

static sigset_t all;

static void *wait_for_any(void *unused) {
    int signal;
    CHECK(sigwait(&all, &signal) == 0 && signal == SIGUSR1);
    return unused;
}

int main(void) {
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    start_threaded(MPI_THREAD_FUNNELED);
    pthread_sigmask(SIG_SETMASK, &all, NULL);
    for (int number = SIGRTMIN; number <= SIGRTMAX; number++)
        signal(number, SIG_IGN);
    pthread_t waiter = spawn(wait_for_any, NULL);
    be_restored();
    CHECK(pthread_kill(waiter, SIGUSR1) == 0);
    join(waiter);
    return finish();
}
