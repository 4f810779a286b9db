// Event descriptors keep their count and their mode.
#include "state.h"

#include <sys/eventfd.h>

int main(void) {
    start();
    int counter = eventfd(0, EFD_NONBLOCK), semaphore = eventfd(2, EFD_NONBLOCK | EFD_SEMAPHORE);
    eventfd_t value = 1L << 40;
    eventfd_write(counter, value);
    be_restored();
    CHECK(eventfd_read(counter, &value) == 0 && value == 1L << 40);
    for (int taken = 0; taken < 2; taken++)
        CHECK(eventfd_read(semaphore, &value) == 0 && value == 1);
    CHECK(eventfd_read(semaphore, &value) == -1 && errno == EAGAIN);
    return finish();
}
