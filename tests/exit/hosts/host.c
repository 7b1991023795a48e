/* A host that opens the library with dlopen:
 *
 *   host LIBRARY DEVICE MODEL exit ENDING KEEPING MOMENT MICROSECONDS   ends in that way; hosts.rs lists the words
 *   host LIBRARY DEVICE MODEL reopen TIMES                              opens it, infers and closes it, again and again
 *   host LIBRARY DEVICE MODEL interrupted                               starts an engine, and exits on SIGINT
 *
 * MODEL takes one picture, [1,3,64,64]. */
#include <dlfcn.h>
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "threads.h"
#include "vkserve.h"

#define FUNCTIONS(F) \
    F(vks_last_error) F(vks_release) F(vks_set) F(vks_options_new) F(vks_start) F(vks_shutdown) F(vks_spec_from_file) \
    F(vks_load) F(vks_unload) F(vks_input) F(vks_output) F(vks_request_new) F(vks_request_input) F(vks_infer) \
    F(vks_set_log)
#define DECLARE(name) __typeof__(name) *name;
#define FIND(name) require((api.name = (__typeof__(name) *)dlsym(library, #name)) != NULL, #name);

enum { SIDE = 64, STATUS = 7 };

static struct { FUNCTIONS(DECLARE) } api;
static const char *library_path, *device, *model_path, *ending, *keeping, *moment;
static void *library;
static vks_engine engine;
static vks_model model;
/* Set by the oldest exit handler: the host's logger is gone. */
static _Atomic int torn_down;

static void require(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "failed: %s\n", what);
    _exit(85);
}

static void check(vks_status status) { require(status == VKS_OK, api.vks_last_error()); }

/* For a thread that the exit may overtake. */
static void check_or_rest(vks_status status) {
    while (status == VKS_STOPPED) pause();
    check(status);
}

static int is(const char *word, const char *other) { return !strcmp(word, other); }

static pthread_t spawn(void *(*work)(void *)) {
    pthread_t thread;
    require(!pthread_create(&thread, NULL, work, NULL), "pthread_create");
    return thread;
}

static void log_line(void *user, int32_t level, const char *message) {
    (void)user, (void)level;
    require(!torn_down, message);
}

static void *open_library(void *unused) {
    library = dlopen(library_path, RTLD_NOW | RTLD_LOCAL);
    require(library != NULL, dlerror());
    FUNCTIONS(FIND)
    check(api.vks_set_log(VKS_LOG_DEBUG, log_line, NULL));
    return unused;
}

static vks_engine start(void) {
    vks_options options;
    vks_engine started;
    check(api.vks_options_new(&options));
    check(api.vks_set(options, "device", device));
    check(api.vks_set(options, "cache_dir", ""));
    /* A software driver compiles inside a first run. */
    check(api.vks_set(options, "shutdown_timeout_ms", "200000"));
    check_or_rest(api.vks_start(options, &started));
    check(api.vks_release(options));
    return started;
}

static vks_model load(vks_engine into) {
    vks_spec spec;
    vks_model loaded;
    check(api.vks_spec_from_file(model_path, &spec));
    check_or_rest(api.vks_load(into, "net", spec, &loaded));
    check(api.vks_release(spec));
    return loaded;
}

/* Gives the sum of the first output's magnitudes. */
static double infer(vks_model on) {
    static const int64_t shape[] = {1, 3, SIDE, SIDE};
    float pixels[3 * SIDE * SIDE];
    for (int at = 0; at < 3 * SIDE * SIDE; at++) pixels[at] = (float)(at % 17) / 8 - 1;
    vks_tensor input = VKS_TENSOR_INIT, output = VKS_TENSOR_INIT;
    vks_request request;
    vks_outputs outputs;
    check(api.vks_input(on, 0, &input));
    input.rank = 4, input.shape = shape, input.data = pixels, input.bytes = sizeof pixels;
    check(api.vks_request_new(&request));
    check(api.vks_request_input(request, &input));
    check_or_rest(api.vks_infer(on, request, &outputs));
    check(api.vks_output(outputs, 0, &output));
    double sum = 0;
    for (size_t at = 0; at < output.bytes / sizeof(float); at++) sum += fabs(((const float *)output.data)[at]);
    require(isfinite(sum) && sum > 0, "the answer is finite and not all zeros");
    check(api.vks_release(outputs));
    check(api.vks_release(request));
    return sum;
}

static void *keep_loading(void *unused) {
    for (const vks_engine own = is(moment, "starting") ? start() : engine;;) {
        infer(load(own));
        check_or_rest(api.vks_unload(own, "net"));
    }
    return unused;
}

static void *keep_inferring(void *unused) {
    for (const double sum = infer(model);;) require(fabs(infer(model) - sum) < 1e-3 * sum, "each answer is the same");
    return unused;
}

static void reach_the_moment(void) {
    if (is(moment, "starting")) {
        spawn(keep_loading);
        while (!count_engines()) usleep(200);
        return;
    }
    engine = start();
    if (is(moment, "loading")) {
        spawn(keep_loading);
        return;
    }
    infer(model = load(engine));
    if (is(moment, "inferring")) spawn(keep_inferring), spawn(keep_inferring);
    if (is(moment, "engine-released")) check(api.vks_release(engine)), engine = 0;
    if (is(moment, "model-released")) check(api.vks_release(model)), model = 0;
    if (is(moment, "shut-down")) check(api.vks_shutdown(engine, NULL));
}

static void *open_and_reach_the_moment(void *unused) {
    open_library(NULL);
    reach_the_moment();
    return unused;
}

/* What the destructor of a C++ global does, after the hook and the driver's own handlers. */
static void tear_down(void) {
    torn_down = 1;
    if (!is(keeping, "released-at-exit") || !engine) return;
    vks_engine another;
    require(api.vks_unload(engine, "net") == VKS_STOPPED && *api.vks_last_error(), "the engine says that it has stopped");
    require(api.vks_start(0, &another) == VKS_STOPPED, "no engine starts during the exit");
    check(api.vks_shutdown(engine, NULL));
    if (is(moment, "loading") || is(moment, "inferring")) return;
    check(api.vks_release(engine));
    if (model) check(api.vks_release(model));
}

static void *leave(void *unused) {
    exit(STATUS);
    return unused;
}

static int end_the_process(useconds_t delay) {
    atexit(tear_down);
    if (is(keeping, "opened-on-a-thread")) {
        pthread_join(spawn(open_and_reach_the_moment), NULL);
    } else {
        open_and_reach_the_moment(NULL);
    }
    if (is(keeping, "closed")) require(!dlclose(library), "dlclose");
    usleep(delay);
    if (is(ending, "exit")) leave(NULL);
    if (is(ending, "exit-on-a-thread")) pthread_join(spawn(leave), NULL);
    return 0;
}

static void *open_and_infer(void *unused) {
    static double first;
    open_library(NULL);
    const double sum = infer(model = load(engine = start()));
    require(sum == (first = first ? first : sum), "each answer is the same");
    check(api.vks_release(engine));
    check(api.vks_release(model));
    return unused;
}

/* The work is on threads that have ended by the dlclose, since glibc keeps a library for their thread-locals. */
static int reopen(int times) {
    int threads = 0;
    for (int round = 0; round < times; round++) {
        pthread_join(spawn(open_and_infer), NULL);
        require(!dlclose(library), "dlclose");
        if (round == 0) threads = count_threads("");
    }
    for (int tries = 0; count_threads("") > threads || count_engines(); tries++, usleep(2000)) {
        require(tries < 5000, "the threads do not grow");
    }
    return 0;
}

static sigset_t ctrl_c;

static void *leave_on_ctrl_c(void *unused) {
    int received;
    require(!sigwait(&ctrl_c, &received), "sigwait");
    return leave(unused);
}

static int start_until_interrupted(void) {
    sigemptyset(&ctrl_c);
    sigaddset(&ctrl_c, SIGINT);
    pthread_sigmask(SIG_BLOCK, &ctrl_c, NULL);
    const pthread_t handler = spawn(leave_on_ctrl_c);
    open_library(NULL);
    start();
    return pthread_join(handler, NULL);
}

int main(int count, char **words) {
    require(count == 5 || count == 6 || count == 9, "the usage");
    library_path = words[1], device = words[2], model_path = words[3];
    if (is(words[4], "interrupted")) return start_until_interrupted();
    if (is(words[4], "reopen")) return reopen(atoi(words[5]));
    ending = words[5], keeping = words[6], moment = words[7];
    return end_the_process((useconds_t)atoi(words[8]));
}
