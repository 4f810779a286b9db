// POSIX timers keep their ids, values and times, and those that run a thread still do.
#include "state.h"

static atomic_int signals, calls;

static void on_signal(int signal, siginfo_t *info, void *context) {
    CHECK(signal == SIGUSR1 && info->si_value.sival_int == 42 && context);
    signals++;
}

static void on_thread(union sigval value) {
    CHECK(value.sival_int == 42);
    calls++;
}

static timer_t make_timer(int notify, struct timespec period) {
    struct sigevent event = {.sigev_notify = notify, .sigev_signo = SIGUSR1};
    event.sigev_value.sival_int = 42;
    event.sigev_notify_function = notify == SIGEV_THREAD ? on_thread : NULL;
    timer_t timer;
    CHECK(timer_create(CLOCK_MONOTONIC, &event, &timer) == 0);
    CHECK(timer_settime(timer, 0, &(struct itimerspec){period, period}, NULL) == 0);
    return timer;
}

int main(void) {
    start_threaded(MPI_THREAD_FUNNELED);
    sigaction(SIGUSR1, &(struct sigaction){.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO}, 0);
    struct timespec often = {.tv_nsec = 20000000}, seldom = {.tv_sec = 1000};
    timer_delete(make_timer(SIGEV_NONE, seldom)); // Leaves a gap in the ids.
    timer_t distant = make_timer(SIGEV_NONE, seldom);
    timer_t signalling = make_timer(SIGEV_SIGNAL, often), calling = make_timer(SIGEV_THREAD, often);
    be_restored();
#ifdef ANOTHER_THREAD_TIMER
    CHECK(timer_delete(make_timer(SIGEV_THREAD, seldom)) == 0);
#endif
    signals = calls = 0;
    AWAIT(signals >= 2 && calls >= 2);
    struct itimerspec left;
    CHECK(timer_gettime(distant, &left) == 0);
    CHECK(500 < left.it_value.tv_sec && left.it_value.tv_sec < 1000);
    CHECK(timer_delete(signalling) == 0 && timer_delete(calling) == 0);
    return finish();
}
