// Pipes keep their contents, size and flags, and a closed end stays closed.
#include "state.h"

int main(void) {
    static char sent[200000], received[sizeof sent];
    start();
    int large[2], ended[2];
    CHECK(pipe2(large, O_NONBLOCK) == 0 && pipe(ended) == 0);
    CHECK(fcntl(large[1], F_SETPIPE_SZ, sizeof sent) > 0);
    for (size_t index = 0; index < sizeof sent; index++)
        sent[index] = rand();
    CHECK(write(large[1], sent, sizeof sent) == sizeof sent);
    CHECK(write(ended[1], "last words", 10) == 10 && close(ended[1]) == 0);
    be_restored();
    CHECK(read(large[0], received, sizeof received) == sizeof sent);
    CHECK(memcmp(sent, received, sizeof sent) == 0);
    CHECK(read(large[0], received, 1) == -1 && errno == EAGAIN);
    CHECK(write(large[1], "more", 4) == 4 && reads(large[0], "more"));
    CHECK(reads(ended[0], "last words") && reads(ended[0], ""));
    return finish();
}
