/* A fake driver's teardown, which is preloaded into an application. It fails the process if an engine is still
 * running. A real driver would crash only now and then. */
#include <unistd.h>

#include "threads.h"

__attribute__((destructor)) static void teardown(void) {
    if (engines_end()) return;
    fprintf(stderr, "%d engines are live at the driver's teardown\n", count_engines());
    _exit(86);
}
