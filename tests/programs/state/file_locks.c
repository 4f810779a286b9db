// All three kinds of file lock are held again.
#include "state.h"

#include <sys/file.h>

static int is_locked(const char *name, off_t offset) {
    struct flock probe = {.l_type = F_WRLCK, .l_start = offset, .l_len = 1};
    CHECK(fcntl(open(own(name), O_RDWR), F_OFD_GETLK, &probe) == 0);
    return probe.l_type != F_UNLCK;
}

int main(void) {
    start();
    struct flock range = {.l_type = F_WRLCK, .l_start = 2, .l_len = 3};
    CHECK(fcntl(create_file("posix", "contents"), F_SETLK, &range) == 0);
    CHECK(fcntl(create_file("open", "contents"), F_OFD_SETLK, &range) == 0);
    CHECK(flock(create_file("whole", "contents"), LOCK_EX) == 0);
    be_restored();
    CHECK(is_locked("posix", 4) && !is_locked("posix", 5));
    CHECK(is_locked("open", 2) && !is_locked("open", 1));
    CHECK(flock(open(own("whole"), O_RDWR), LOCK_SH | LOCK_NB) == -1 && errno == EWOULDBLOCK);
    return finish();
}
