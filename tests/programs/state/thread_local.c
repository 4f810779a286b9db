// Each thread keeps its own variables, keys, name and result.
#include "state.h"

enum { THREADS = 4 };
static _Thread_local volatile long mine;
static pthread_key_t key;
static atomic_int ready, restored;

static void *keep(void *number) {
    char name[16], name_after[16];
    snprintf(name, sizeof name, "keeper %d", (int)(long)number);
    pthread_setname_np(pthread_self(), name);
    mine = (long)number;
    pthread_setspecific(key, number);
    ready++;
    AWAIT(restored);
    CHECK(mine == (long)number && pthread_getspecific(key) == number);
    pthread_getname_np(pthread_self(), name_after, sizeof name_after);
    CHECK(strcmp(name, name_after) == 0);
    return number;
}

int main(void) {
    start_threaded(MPI_THREAD_FUNNELED);
    pthread_key_create(&key, NULL);
    pthread_t threads[THREADS];
    for (long number = 0; number < THREADS; number++)
        threads[number] = spawn(keep, (void *)(number + 1));
    mine = -1;
    AWAIT(ready == THREADS);
    be_restored();
    restored = 1;
    for (long number = 0; number < THREADS; number++)
        CHECK(join(threads[number]) == (void *)(number + 1));
    CHECK(mine == -1);
    return finish();
}
