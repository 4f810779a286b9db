// A library loaded before the snapshot works, and another can be loaded after it.
#include "state.h"

#include <dlfcn.h>

int main(void) {
    start();
    void *maths = dlopen("libm.so.6", RTLD_LAZY);
    be_restored();
    double (*cube_root)(double) = dlsym(maths, "cbrt");
    CHECK(cube_root && cube_root(8) == 2 && dlclose(maths) == 0);
    void *openmp = dlopen("libgomp.so.1", RTLD_NOW);
    CHECK(openmp);
    int (*team_size)(void) = dlsym(openmp, "omp_get_num_threads");
    CHECK(team_size && team_size() == 1);
    return finish();
}
