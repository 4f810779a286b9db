// Pages that fault when read do not break a snapshot, keep their contents and still fault.
#include "state.h"

#include <setjmp.h>

enum { GUARD_INSTALL = 102 }; // MADV_GUARD_INSTALL, from Linux 6.13.
static sigjmp_buf escape;

static void on_fault(int signal) {
    siglongjmp(escape, signal);
}

static int faults(volatile char *address) {
    if (sigsetjmp(escape, 1))
        return 1;
    *address = *address;
    return 0;
}

int main(void) {
    start();
    char *pages = map(5 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE, -1);
    memset(pages, 7, 5 * PAGE);
    mprotect(pages, PAGE, PROT_NONE);
    mprotect(pages + PAGE, PAGE, PROT_READ);
    int guarded = madvise(pages + 3 * PAGE, PAGE, GUARD_INSTALL) == 0;
    char *reserved = map(1L << 40, PROT_NONE, MAP_PRIVATE | MAP_NORESERVE, -1);
    be_restored();
    signal(SIGSEGV, on_fault);
    CHECK(faults(pages) && faults(pages + PAGE) && faults(pages + 3 * PAGE) == guarded);
    CHECK(mprotect(pages, PAGE, PROT_READ) == 0);
    CHECK(pages[0] == 7 && pages[PAGE] == 7 && pages[2 * PAGE] == 7 && pages[4 * PAGE] == 7);
    CHECK(faults(reserved) && mprotect(reserved, PAGE, PROT_READ | PROT_WRITE) == 0);
    CHECK(!faults(reserved));
    return finish();
}
