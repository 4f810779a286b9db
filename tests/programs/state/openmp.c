// A team of OpenMP threads is snapshotted at work, and grows afterwards.
#include "state.h"

#include <omp.h>

static _Thread_local int member = -1;

static void sum_with(int threads) {
    enum { TERMS = 100000 };
    long sum = 0;
#pragma omp parallel num_threads(threads)
    {
        CHECK(omp_get_num_threads() == threads);
        CHECK(member == -1 || member == omp_get_thread_num());
        member = omp_get_thread_num();
#pragma omp for reduction(+ : sum) schedule(dynamic, 1000)
        for (long term = 1; term <= TERMS; term++)
            sum += term;
    }
    CHECK(sum == (long)TERMS * (TERMS + 1) / 2);
}

int main(void) {
    start_threaded(MPI_THREAD_FUNNELED);
    sum_with(3);
    UNTIL_RESTORED sum_with(3);
    sum_with(5);
    return finish();
}
