// Under `ulimit -v`, as much can be mapped after a checkpoint as before.
#include "state.h"

static size_t free_mibibytes(void) {
    for (size_t count = 1024;; count--) {
        void *memory = mmap(NULL, count * MIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (memory != MAP_FAILED) {
            munmap(memory, count * MIB);
            return count;
        }
    }
}

int main(void) {
    start();
    memset(map(32 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE, -1), 1, 32 * MIB);
    // Too little is left for a copy of the rank.
    map((free_mibibytes() - 24) * MIB, PROT_NONE, MAP_PRIVATE, -1);
    gate("full");
    CHECK(free_mibibytes() >= 22);
    be_restored();
    CHECK(free_mibibytes() >= 22);
    return finish();
}
