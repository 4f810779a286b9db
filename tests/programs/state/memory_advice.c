// Advice on a mapping outlives the process; losing huge pages is a lasting slowdown.
#include "state.h"

static int has_flag(const char *address, const char *flag) {
    FILE *maps = fopen("/proc/self/smaps", "r");
    char line[PAGE];
    int inside = 0, found = 0;
    while (fgets(line, sizeof line, maps)) {
        unsigned long from, to;
        if (sscanf(line, "%lx-%lx ", &from, &to) == 2)
            inside = from <= (unsigned long)address && (unsigned long)address < to;
        else if (inside && strncmp(line, "VmFlags:", 8) == 0)
            found = strstr(line, flag) != NULL;
    }
    fclose(maps);
    return found;
}

int main(void) {
    enum { KINDS = 4 };
    const int advice[KINDS] = {MADV_HUGEPAGE, MADV_NOHUGEPAGE, MADV_DONTFORK, MADV_NORMAL};
    const char *flags[KINDS] = {" hg", " nh", " dc", " hg"};
    char *memory[KINDS];
    int had[KINDS];
    start();
    for (int kind = 0; kind < KINDS; kind++) {
        memory[kind] = map(4 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE, -1);
        madvise(memory[kind], 4 * MIB, advice[kind]);
        memset(memory[kind], 1, 4 * MIB);
        had[kind] = has_flag(memory[kind], flags[kind]);
    }
    be_restored();
    for (int kind = 0; kind < KINDS; kind++)
        CHECK(has_flag(memory[kind], flags[kind]) == had[kind] && memory[kind][3 * MIB] == 1);
    return finish();
}
