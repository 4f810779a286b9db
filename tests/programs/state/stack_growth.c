// The main stack still grows on demand.
#include "state.h"

static int descend(int depth) {
    volatile char frame[PAGE];
    frame[0] = 1;
    int below = depth > 1 ? descend(depth - 1) : 0;
    return below + frame[0];
}

int main(void) {
    start();
    be_restored();
    CHECK(descend(1024) == 1024);
    return finish();
}
