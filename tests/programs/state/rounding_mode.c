// The floating-point environment of both the vector unit and the x87.
#include "state.h"

#include <fenv.h>
#include <math.h>

int main(void) {
    start();
    fesetround(FE_UPWARD);
    feraiseexcept(FE_DIVBYZERO);
    be_restored();
    volatile double small = 0.25;
    volatile long double wide = 0.25;
    CHECK(lrint(small) == 1 && lrintl(wide) == 1);
    CHECK(fetestexcept(FE_DIVBYZERO));
    return finish();
}
