// The mask for new files.
#include "state.h"

#include <sys/stat.h>

int main(void) {
    start();
    umask(0137);
    be_restored();
    CHECK(umask(0) == 0137);
    return finish();
}
