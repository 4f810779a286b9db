// The process still looks like the program, to itself and to ps.
#include "state.h"

static void slurp(const char *path, char *buffer) {
    int file = open(path, O_RDONLY);
    CHECK(read(file, buffer, PAGE - 1) > 0);
    close(file);
}

static void describe(char description[3][PAGE]) {
    CHECK(readlink("/proc/self/exe", description[0], PAGE - 1) > 0);
    slurp("/proc/self/cmdline", description[1]);
    slurp("/proc/self/comm", description[2]);
}

int main(void) {
    static char before[3][PAGE], after[3][PAGE];
    start();
    describe(before);
    setenv("SET_BY_THE_PROGRAM", "yes", 1);
    be_restored();
    describe(after);
    for (int part = 0; part < 3; part++)
        CHECK(memcmp(before[part], after[part], PAGE) == 0);
    CHECK(strcmp(getenv("SET_BY_THE_PROGRAM"), "yes") == 0);
    return finish();
}
