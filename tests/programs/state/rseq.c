// sched_getcpu reads an area that the kernel updates only while it is registered.
#include "state.h"

#include <sched.h>

static atomic_int restored;

static void *visit_every_cpu(void *unused) {
    AWAIT(restored);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        cpu_set_t set;
        CPU_ZERO(&set);
        CPU_SET(cpu, &set);
        if (sched_setaffinity(0, sizeof set, &set) == 0)
            CHECK(sched_getcpu() == cpu);
    }
    return unused;
}

int main(void) {
    start_threaded(MPI_THREAD_FUNNELED);
    pthread_t thread = spawn(visit_every_cpu, NULL);
    be_restored();
    restored = 1;
    visit_every_cpu(NULL);
    join(thread);
    return finish();
}
