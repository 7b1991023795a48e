/* An application that opens the library with dlopen. Its arguments are LIBRARY DEVICE MODEL, and then one of these:
 *
 *   exit ENDING LIBRARY_USE MOMENT MICROSECONDS   exits in that way; applications.rs lists the words
 *   reopen TIMES                                  opens the library, infers and closes the library, again and again
 *   interrupted                                   starts an engine, and exits on SIGINT
 *
 * MODEL takes one image of the shape [1,3,64,64]. */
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
static const char *library_path;
static const char *device;
static const char *model_path;
static const char *ending;
static const char *library_use;
static const char *moment;
static void *library;
static vks_engine engine;
static vks_model model;
/* Set by the oldest exit handler: the application's logger is gone. */
static _Atomic int torn_down;

static void require(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "failed: %s\n", what);
    _exit(85);
}

static void check(vks_status status) { require(status == VKS_OK, api.vks_last_error()); }

/* Blocks for ever if the engine has stopped, because another thread is then exiting. */
static void check_unless_exiting(vks_status status) {
    while (status == VKS_STOPPED) pause();
    check(status);
}

static int equals(const char *word, const char *other) { return !strcmp(word, other); }

static pthread_t spawn(void *(*work)(void *)) {
    pthread_t thread;
    require(!pthread_create(&thread, NULL, work, NULL), "pthread_create");
    return thread;
}

static void log_line(void *user, int32_t level, const char *message) {
    (void)user;
    (void)level;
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
    check_unless_exiting(api.vks_start(options, &started));
    check(api.vks_release(options));
    return started;
}

static vks_model load(vks_engine into) {
    vks_spec spec;
    vks_model loaded;
    check(api.vks_spec_from_file(model_path, &spec));
    check_unless_exiting(api.vks_load(into, "net", spec, &loaded));
    check(api.vks_release(spec));
    return loaded;
}

/* Gives the sum of the first output's magnitudes. */
static double infer(vks_model on) {
    static const int64_t shape[] = {1, 3, SIDE, SIDE};
    float pixels[3 * SIDE * SIDE];
    for (int at = 0; at < 3 * SIDE * SIDE; at++) pixels[at] = (float)(at % 17) / 8 - 1;
    vks_tensor input = VKS_TENSOR_INIT;
    vks_tensor output = VKS_TENSOR_INIT;
    vks_request request;
    vks_outputs outputs;
    check(api.vks_input(on, 0, &input));
    input.rank = 4;
    input.shape = shape;
    input.data = pixels;
    input.bytes = sizeof pixels;
    check(api.vks_request_new(&request));
    check(api.vks_request_input(request, &input));
    check_unless_exiting(api.vks_infer(on, request, &outputs));
    check(api.vks_output(outputs, 0, &output));
    double sum = 0;
    for (size_t at = 0; at < output.bytes / sizeof(float); at++) sum += fabs(((const float *)output.data)[at]);
    require(isfinite(sum) && sum > 0, "the answer is finite and not all zeros");
    check(api.vks_release(outputs));
    check(api.vks_release(request));
    return sum;
}

static void *keep_loading(void *unused) {
    const vks_engine own = equals(moment, "starting") ? start() : engine;
    for (;;) {
        infer(load(own));
        check_unless_exiting(api.vks_unload(own, "net"));
    }
    return unused;
}

static void *keep_inferring(void *unused) {
    const double sum = infer(model);
    for (;;) require(fabs(infer(model) - sum) < 1e-3 * sum, "each answer is the same");
    return unused;
}

static void reach_the_moment(void) {
    if (equals(moment, "starting")) {
        spawn(keep_loading);
        while (!count_engines()) usleep(200);
        return;
    }
    engine = start();
    if (equals(moment, "loading")) {
        spawn(keep_loading);
        return;
    }
    model = load(engine);
    infer(model);
    if (equals(moment, "inferring")) {
        spawn(keep_inferring);
        spawn(keep_inferring);
    }
    if (equals(moment, "engine-released")) {
        check(api.vks_release(engine));
        engine = 0;
    }
    if (equals(moment, "model-released")) {
        check(api.vks_release(model));
        model = 0;
    }
    if (equals(moment, "shut-down")) check(api.vks_shutdown(engine, NULL));
}

static void *open_and_reach_the_moment(void *unused) {
    open_library(NULL);
    reach_the_moment();
    return unused;
}

/* Acts like the destructor of a C++ global, which runs after the library's exit hook and the driver's handlers. */
static void tear_down(void) {
    torn_down = 1;
    if (!equals(library_use, "released-at-exit") || !engine) return;
    vks_engine another;
    require(api.vks_unload(engine, "net") == VKS_STOPPED && *api.vks_last_error(), "the engine says that it has stopped");
    require(api.vks_start(0, &another) == VKS_STOPPED, "no engine starts during the exit");
    check(api.vks_shutdown(engine, NULL));
    if (equals(moment, "loading") || equals(moment, "inferring")) return;
    check(api.vks_release(engine));
    if (model) check(api.vks_release(model));
}

static void *call_exit(void *unused) {
    exit(STATUS);
    return unused;
}

static int end_the_process(useconds_t delay) {
    atexit(tear_down);
    if (equals(library_use, "opened-on-a-thread")) {
        pthread_join(spawn(open_and_reach_the_moment), NULL);
    } else {
        open_and_reach_the_moment(NULL);
    }
    if (equals(library_use, "closed")) require(!dlclose(library), "dlclose");
    usleep(delay);
    if (equals(ending, "exit")) call_exit(NULL);
    if (equals(ending, "exit-on-a-thread")) pthread_join(spawn(call_exit), NULL);
    return 0;
}

static void *open_and_infer(void *unused) {
    static double first;
    open_library(NULL);
    engine = start();
    model = load(engine);
    const double sum = infer(model);
    if (!first) first = sum;
    require(sum == first, "each answer is the same");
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
    for (int tries = 0; count_threads("") > threads || count_engines(); tries++) {
        require(tries < 5000, "the threads do not grow");
        usleep(2000);
    }
    return 0;
}

static sigset_t ctrl_c;

static void *exit_on_ctrl_c(void *unused) {
    int received;
    require(!sigwait(&ctrl_c, &received), "sigwait");
    return call_exit(unused);
}

static int start_until_interrupted(void) {
    sigemptyset(&ctrl_c);
    sigaddset(&ctrl_c, SIGINT);
    pthread_sigmask(SIG_BLOCK, &ctrl_c, NULL);
    const pthread_t handler = spawn(exit_on_ctrl_c);
    open_library(NULL);
    start();
    return pthread_join(handler, NULL);
}

int main(int argc, char **argv) {
    require(argc == 5 || argc == 6 || argc == 9, "the usage");
    library_path = argv[1];
    device = argv[2];
    model_path = argv[3];
    if (equals(argv[4], "interrupted")) return start_until_interrupted();
    if (equals(argv[4], "reopen")) return reopen(atoi(argv[5]));
    ending = argv[5];
    library_use = argv[6];
    moment = argv[7];
    return end_the_process((useconds_t)atoi(argv[8]));
}
