// Interval timers go on ticking, and keep what is left of their time.
#include "state.h"

#include <sys/time.h>

static atomic_int ticks;

static void tick(int signal) {
    (void)signal;
    ticks++;
}

int main(void) {
    start();
    signal(SIGALRM, tick);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 20000}, {0, 20000}}, NULL);
    setitimer(ITIMER_VIRTUAL, &(struct itimerval){{7, 0}, {1000, 0}}, NULL);
    be_restored();
    int before = ticks;
    AWAIT(ticks >= before + 2);
    struct itimerval left;
    getitimer(ITIMER_VIRTUAL, &left);
    CHECK(left.it_interval.tv_sec == 7);
    CHECK(500 < left.it_value.tv_sec && left.it_value.tv_sec <= 1000);
    alarm(0);
    return finish();
}
