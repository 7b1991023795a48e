/* A fake driver that registers exit handlers, and fails the process if they run while the driver is in use. The Vulkan
 * loader opens it and then skips it, since it has no entry point. */
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "threads.h"

static _Atomic int is_loading;

static void fail(const char *why) {
    fprintf(stderr, "the driver was torn down %s\n", why);
    _exit(86);
}

static void tear_down_after_loading(void) {
    if (is_loading) fail("while it was being loaded");
}

/* With INTERRUPT_THE_APPLICATION set, Ctrl-C comes right after the handler is registered. */
__attribute__((constructor)) static void load(void) {
    if (!getenv("INTERRUPT_THE_APPLICATION")) return;
    is_loading = 1;
    atexit(tear_down_after_loading);
    kill(getpid(), SIGINT);
    /* More handlers follow, so that the newest one is the driver's whenever the application exits. */
    for (int count = 0; count < 500; count++) {
        usleep(20);
        atexit(tear_down_after_loading);
    }
    is_loading = 0;
}

static void tear_down_after_the_engines(void) {
    if (!engines_end()) fail("before the engine");
}

/* A driver's shader compiler does this when it first reaches a static C++ object. */
void register_late_handler(void) { atexit(tear_down_after_the_engines); }
