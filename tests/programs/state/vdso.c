// glibc keeps pointers into the vdso, which is at another address in a new process.
#include "state.h"

#include <sys/syscall.h>
#include <sys/time.h>

static void check_clocks(void) {
    struct timespec before, after;
    struct timeval day;
    syscall(SYS_clock_gettime, CLOCK_REALTIME, &before);
    CHECK(gettimeofday(&day, NULL) == 0);
    double now = seconds(CLOCK_REALTIME);
    time_t coarse = time(NULL);
    syscall(SYS_clock_gettime, CLOCK_REALTIME, &after);
    CHECK(before.tv_sec <= day.tv_sec && day.tv_sec <= after.tv_sec);
    CHECK(before.tv_sec <= now && now <= after.tv_sec + 1);
    CHECK(before.tv_sec - 1 <= coarse && coarse <= after.tv_sec);
    CHECK(clock_getres(CLOCK_MONOTONIC, &after) == 0);
}

int main(void) {
    start();
    UNTIL_RESTORED check_clocks();
    check_clocks();
    return finish();
}
