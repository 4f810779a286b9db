// Twenty thousand mappings, kept apart by their protections.
#include "state.h"

enum { MAPPINGS = 20000 };

int main(void) {
    start();
    char *pages = map((size_t)MAPPINGS * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE, -1);
    for (long page = 0; page < MAPPINGS; page++) {
        if (page % 5 < 2)
            *(long *)(pages + page * PAGE) = page;
        if (page % 2)
            CHECK(mprotect(pages + page * PAGE, PAGE, PROT_READ) == 0);
    }
    be_restored();
    int zeros = open("/dev/zero", O_RDONLY);
    for (long page = 0; page < MAPPINGS; page++) {
        CHECK(*(long *)(pages + page * PAGE) == (page % 5 < 2 ? page : 0));
        CHECK(read(zeros, pages + page * PAGE, 1) == (page % 2 ? -1 : 1));
    }
    return finish();
}
