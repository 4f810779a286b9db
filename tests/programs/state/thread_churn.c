// Threads start and end all the time, so some do so during the snapshot.
#include "state.h"

static void *allocate(void *size) {
    free(memset(malloc((size_t)size), 1, (size_t)size));
    return size;
}

int main(void) {
    start_threaded(MPI_THREAD_FUNNELED);
    UNTIL_RESTORED {
        pthread_t small = spawn(allocate, (void *)100), large = spawn(allocate, (void *)MIB);
        CHECK(join(small) == (void *)100 && join(large) == (void *)MIB);
    }
    return finish();
}
