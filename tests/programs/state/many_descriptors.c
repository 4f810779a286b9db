// More descriptors than one message can carry, or select can name.
#include "state.h"

#include <sys/resource.h>

enum { PIPES = 600 };

int main(void) {
    static int ends[PIPES][2];
    start();
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    CHECK(setrlimit(RLIMIT_NOFILE, &files) == 0);
    for (int index = 0; index < PIPES; index++)
        CHECK(pipe(ends[index]) == 0 && write(ends[index][1], &index, sizeof index) > 0);
    be_restored();
    for (int index = 0, found; index < PIPES; index++)
        CHECK(read(ends[index][0], &found, sizeof found) > 0 && found == index);
    return finish();
}
