// Each rank has a child nearly all the time, and still gets saved.
#include "state.h"

int main(void) {
    start();
    CHECK(system("true") == 0);
    UNTIL_RESTORED CHECK(system("sleep 0.1; exit 3") == 3 << 8);
    return finish();
}
