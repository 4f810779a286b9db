// The widest vector registers hold a pattern while the snapshot interrupts the program.
#include "state.h"

#include <sys/syscall.h>

#define LOW "0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15"
#define HIGH "16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31"

// Loads the registers, waits for the gate with raw system calls, and stores them. The
// compiler keeps nothing in them across a call, so none is declared as changed.
#define HOLDER(name, move, kind, numbers)                                                          \
    __attribute__((noipa)) static void name(void *in, void *out, const char *gate) {               \
        __asm__ volatile(".irp n," numbers "\n" move " 64*\\n(%0), %%" kind "\\n\n.endr\n"         \
                         "1: mov %3, %%eax\n syscall\n test %%eax, %%eax\n jnz 1b\n"               \
                         ".irp n," numbers "\n" move " %%" kind "\\n, 64*\\n(%1)\n.endr"           \
                         :                                                                         \
                         : "b"(in), "d"(out), "D"(gate), "i"(SYS_access), "S"(F_OK)                \
                         : "rax", "rcx", "r11", "memory");                                         \
    }

HOLDER(hold_avx512, "vmovdqu64", "zmm", LOW "," HIGH)
HOLDER(hold_avx, "vmovdqu", "ymm", LOW)
HOLDER(hold_sse, "movdqu", "xmm", LOW)

int main(void) {
    static unsigned char in[32][64], out[32][64];
    start();
    for (size_t index = 0; index < sizeof in; index++)
        in[index / 64][index % 64] = rand();
    int width = __builtin_cpu_supports("avx512f") ? 64 : __builtin_cpu_supports("avx") ? 32 : 16;
    arrive("restore");
    const char *gate = site_path("gate-", "restore");
    (width == 64 ? hold_avx512 : width == 32 ? hold_avx : hold_sse)(in, out, gate);
    for (int number = 0; number < (width == 64 ? 32 : 16); number++)
        CHECK(memcmp(in[number], out[number], width) == 0);
    return finish();
}
