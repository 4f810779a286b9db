// The heap goes on growing from where it ended.
#include "state.h"

#include <sys/syscall.h>

int main(void) {
    start();
    char *old = sbrk(MIB);
    memset(old, 7, MIB);
    be_restored();
    CHECK((void *)syscall(SYS_brk, 0) == sbrk(0));
    char *fresh = sbrk(8 * MIB);
    CHECK(fresh != (void *)-1 && fresh >= old + MIB);
    memset(fresh, 9, 8 * MIB);
    CHECK(old[0] == 7 && old[MIB - 1] == 7);
    return finish();
}
