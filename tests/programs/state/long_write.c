// A write that is waiting for room is not cut short.
#include "state.h"

#include <sys/ioctl.h>

static int ends[2];
static char data[MIB];

static void *write_all(void *unused) {
    CHECK(write(ends[1], data, MIB) == MIB);
    return unused;
}

int main(void) {
    start_threaded(MPI_THREAD_FUNNELED);
    CHECK(pipe(ends) == 0);
    pthread_t writer = spawn(write_all, NULL);
    int waiting = 0;
    AWAIT(ioctl(ends[0], FIONREAD, &waiting) == 0 && waiting > 0);
    be_restored();
    static char copy[MIB];
    for (ssize_t total = 0, count; total < MIB; total += count)
        CHECK((count = read(ends[0], copy, MIB)) > 0);
    join(writer);
    return finish();
}
