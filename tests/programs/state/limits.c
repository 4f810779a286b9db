// Resource limits that the program has set.
#include "state.h"

#include <sys/resource.h>

int main(void) {
    start();
    struct rlimit files = {700, 900};
    CHECK(setrlimit(RLIMIT_NOFILE, &files) == 0);
    be_restored();
    CHECK(getrlimit(RLIMIT_NOFILE, &files) == 0 && files.rlim_cur == 700 && files.rlim_max == 900);
    return finish();
}
