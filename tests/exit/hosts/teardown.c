/* Preloaded into a host, this stands for a driver that cannot bear an engine to outlive it. A real driver crashes only
 * now and then; this fails every time. */
#include <unistd.h>

#include "threads.h"

__attribute__((destructor)) static void teardown(void) {
    /* The kernel lists a joined thread for a moment longer. */
    for (int tries = 0; count_engines(); tries++) {
        if (tries == 1000) {
            fprintf(stderr, "%d engines are live at the driver's teardown\n", count_engines());
            _exit(86);
        }
        usleep(2000);
    }
}
