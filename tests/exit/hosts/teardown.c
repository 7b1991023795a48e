/* Preloaded into a host, this stands for a driver that cannot bear an engine to outlive it. A real driver crashes only
 * now and then; this fails every time. */
#include <unistd.h>

#include "threads.h"

__attribute__((destructor)) static void teardown(void) {
    if (engines_end()) return;
    fprintf(stderr, "%d engines are live at the driver's teardown\n", count_engines());
    _exit(86);
}
