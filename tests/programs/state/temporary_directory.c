// The TMPDIR of the first run is gone when the job is resumed.
#include "state.h"

int main(void) {
    start();
    char path[PAGE];
    snprintf(path, sizeof path, "%s/scratch-XXXXXX", getenv("TMPDIR"));
    int scratch = mkstemp(path);
    CHECK(pwrite(scratch, "scratch", 7, 0) == 7 && unlink(path) == 0);
    be_restored();
    CHECK(reads(scratch, "scratch"));
    snprintf(path, sizeof path, "%s/later-XXXXXX", getenv("TMPDIR"));
    CHECK(mkstemp(path) >= 0);
    return finish();
}
