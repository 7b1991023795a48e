/* For a leak checker: `cycles DEVICE CACHE_DIR COUNT [leak]` starts an engine, loads, infers and shuts down, COUNT times.
 * With `leak`, one request is never released. */
#include "rig.h"

int main(int count, char **words) {
    HOLDS(count >= 4);
    device = words[1];
    for (int cycle = 0; cycle < atoi(words[3]); cycle++) {
        const vks_engine engine = start(words[2]);
        const vks_model model = load(engine, "double", 2);
        serves(model, cycle, 2);
        if (cycle % 2) OK(vks_unload(engine, "double"));
        finish(engine);
        OK(vks_release(model));
    }
    if (count > 4) tagged(0);
    return 0;
}
