// An epoll set keeps its members and their data, and a thread goes on waiting in it.
#include "state.h"

#include <sys/epoll.h>

static int epoll;

static void *wait_for_event(void *unused) {
    struct epoll_event event;
    CHECK(epoll_wait(epoll, &event, 1, -1) == 1);
    CHECK(event.events == EPOLLIN && event.data.u64 == 0x1234567890);
    return unused;
}

int main(void) {
    start_threaded(MPI_THREAD_FUNNELED);
    epoll = epoll_create1(0);
    int ends[2];
    CHECK(pipe(ends) == 0);
    epoll_ctl(epoll, EPOLL_CTL_ADD, ends[0], &(struct epoll_event){EPOLLIN, {.u64 = 0x1234567890}});
    pthread_t waiter = spawn(wait_for_event, NULL);
    be_restored();
    CHECK(write(ends[1], "x", 1) == 1);
    join(waiter);
    CHECK(epoll_ctl(epoll, EPOLL_CTL_DEL, ends[0], NULL) == 0);
    return finish();
}
