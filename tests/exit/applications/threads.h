/* Counts the threads of this process. */
#include <dirent.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* Counts the threads whose name begins with `prefix`. */
static int count_threads(const char *prefix) {
    int count = 0;
    DIR *tasks = opendir("/proc/self/task");
    for (struct dirent *task; tasks && (task = readdir(tasks));) {
        char path[300];
        char name[32] = "";
        snprintf(path, sizeof path, "/proc/self/task/%s/comm", task->d_name);
        FILE *file = task->d_name[0] == '.' ? NULL : fopen(path, "r");
        if (!file) continue;
        count += fgets(name, sizeof name, file) && !strncmp(name, prefix, strlen(prefix));
        fclose(file);
    }
    if (tasks) closedir(tasks);
    return count;
}

/* The root thread is an engine's first and last thread. Other names will not do: a driver's threads inherit them. */
static int count_engines(void) { return count_threads("vks-root"); }

/* Returns true if no engine is left. The kernel lists a joined thread for a moment longer, so this waits up to 2 s. */
static inline int engines_end(void) {
    for (int tries = 0; count_engines() && tries < 1000; tries++) usleep(2000);
    return !count_engines();
}
