// Neither a checkpoint nor a restore cuts a wait short. Each thread repeats one kind.
#include "state.h"

#include <poll.h>
#include <semaphore.h>
#include <sys/epoll.h>
#include <sys/select.h>

enum { NANOSLEEP, CLOCK_NANOSLEEP, USLEEP, SLEEP, POLL, PPOLL, SELECT, PSELECT, EPOLL, SEMAPHORE };
enum { KINDS = SEMAPHORE + 1, WAIT_MS = 200 };

static atomic_int restored, ready;
static int epoll;
static sem_t never;

static int time_out(int kind) {
    struct timespec span = {.tv_nsec = WAIT_MS * 1000000};
    switch (kind) {
    case NANOSLEEP:
        return nanosleep(&span, NULL) == 0;
    case CLOCK_NANOSLEEP:
        return clock_nanosleep(CLOCK_MONOTONIC, 0, &span, NULL) == 0;
    case USLEEP:
        return usleep(WAIT_MS * 1000) == 0;
    case SLEEP:
        return sleep(1) == 0;
    case POLL:
        return poll(NULL, 0, WAIT_MS) == 0;
    case PPOLL:
        return ppoll(NULL, 0, &span, NULL) == 0;
    case SELECT:
        return select(0, NULL, NULL, NULL, &(struct timeval){.tv_usec = WAIT_MS * 1000}) == 0;
    case PSELECT:
        return pselect(0, NULL, NULL, NULL, &span, NULL) == 0;
    case EPOLL:
        return epoll_wait(epoll, &(struct epoll_event){0}, 1, WAIT_MS) == 0;
    default:
        clock_gettime(CLOCK_REALTIME, &span);
        span.tv_sec++;
        return sem_timedwait(&never, &span) == -1 && errno == ETIMEDOUT;
    }
}

static void *repeat(void *argument) {
    int kind = (int)(long)argument;
    for (ready++; !restored;) {
        double began = seconds(CLOCK_MONOTONIC);
        int whole = time_out(kind) && seconds(CLOCK_MONOTONIC) - began > WAIT_MS * 0.99e-3;
        if (!whole)
            fprintf(stderr, "a wait of kind %d was cut short\n", kind);
        CHECK(whole);
    }
    return NULL;
}

int main(void) {
    start_threaded(MPI_THREAD_FUNNELED);
    epoll = epoll_create1(0);
    sem_init(&never, 0, 0);
    pthread_t threads[KINDS];
    for (long kind = 0; kind < KINDS; kind++)
        threads[kind] = spawn(repeat, (void *)kind);
    AWAIT(ready == KINDS);
    be_restored();
    restored = 1;
    for (int kind = 0; kind < KINDS; kind++)
        join(threads[kind]);
    return finish();
}
