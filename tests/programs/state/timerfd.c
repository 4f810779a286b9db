// Timer descriptors: one that ticks, one that is far off, one that has expired unread.
#include "state.h"

#include <poll.h>
#include <stdint.h>
#include <sys/timerfd.h>

static int make_timer(struct itimerspec times) {
    int timer = timerfd_create(CLOCK_MONOTONIC, 0);
    CHECK(timerfd_settime(timer, 0, &times, NULL) == 0);
    return timer;
}

static uint64_t expirations(int timer) {
    uint64_t count;
    CHECK(read(timer, &count, sizeof count) == sizeof count);
    return count;
}

int main(void) {
    start();
    int ticking = make_timer((struct itimerspec){{0, 10000000}, {0, 10000000}});
    int distant = make_timer((struct itimerspec){.it_value = {1000, 0}});
    struct pollfd expired = {make_timer((struct itimerspec){.it_value = {0, 1}}), POLLIN, 0};
    CHECK(poll(&expired, 1, -1) == 1);
    be_restored();
    CHECK(expirations(ticking) > 0 && expirations(ticking) > 0);
    CHECK(poll(&expired, 1, -1) == 1 && expirations(expired.fd) == 1);
    struct itimerspec left;
    timerfd_gettime(distant, &left);
    CHECK(500 < left.it_value.tv_sec && left.it_value.tv_sec < 1000);
    return finish();
}
