// A shared mapping is still joined to its file, and both are as they were at the snapshot.
#include "state.h"

int main(void) {
    start();
    int file = create_file("mapped", "--------");
    volatile long *in_file = (long *)map(PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file);
    long *anonymous = (long *)map(PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, -1);
    *in_file = 0;
    UNTIL_RESTORED {
        CHECK(++*in_file == ++*anonymous);
        usleep(100);
    }
    long stored;
    CHECK(++*in_file == ++*anonymous);
    CHECK(pread(file, &stored, sizeof stored, 0) == sizeof stored && stored == *anonymous);
    return finish();
}
