// Handlers, ignored signals and the alternate stack.
#include "state.h"

static char alternate[1 << 17];
static char *volatile handler_frame;

static void note(int signal, siginfo_t *info, void *context) {
    CHECK(info->si_signo == signal && context);
    handler_frame = __builtin_frame_address(0);
}

int main(void) {
    start();
    sigaltstack(&(stack_t){.ss_sp = alternate, .ss_size = sizeof alternate}, NULL);
    int flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART;
    struct sigaction action = {.sa_sigaction = note, .sa_flags = flags, .sa_mask = only(SIGURG)};
    sigaction(SIGUSR1, &action, NULL);
    signal(SIGHUP, SIG_IGN);
    be_restored();
    sigaction(SIGUSR1, NULL, &action);
    CHECK((action.sa_flags & flags) == flags && sigismember(&action.sa_mask, SIGURG));
    raise(SIGHUP);
    raise(SIGUSR1);
    CHECK(alternate < handler_frame && handler_frame < alternate + sizeof alternate);
    return finish();
}
