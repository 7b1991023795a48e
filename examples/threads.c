/* Runs several models on several threads, from C:
 *
 *   cargo rustc --release --lib --no-default-features --features capi --crate-type cdylib
 *   cc -pthread -I src/capi examples/threads.c -L target/release -lvkserve -Wl,-rpath,target/release -o threads
 *   ./threads auto nanodet_m.param ultraface.onnx
 *
 * Each model gets made-up inputs from four threads at once, and every answer is compared with its first. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "vkserve.h"

enum { MAX_MODELS = 8, THREADS_PER_MODEL = 4, REQUESTS_PER_THREAD = 3, MAX_AXES = 8, SIDE = 64 };

typedef struct {
    vks_model model;
    vks_request request;
    vks_outputs first;
} job;

/* Any thread may exit, whatever the others are doing. C allows only one thread to call exit. */
static void fail(const char *why) {
    static pthread_mutex_t exiting = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&exiting);
    fprintf(stderr, "error: %s\n", why);
    exit(1);
}

static void check(vks_status status) {
    if (status != VKS_OK) fail(vks_last_error());
}

static void print_log(void *stream, int32_t level, const char *message) {
    fprintf(stream, "%s: %s\n", level == VKS_LOG_ERROR ? "error" : "warning", message);
}

/* Adds an input of zeros. Where the model leaves a size open, the batch is 1 and any other axis SIDE. */
static void add_input(vks_request request, vks_tensor tensor) {
    static const size_t element_bytes[] = {
        [VKS_F32] = 4, [VKS_F16] = 2, [VKS_I64] = 8, [VKS_I32] = 4, [VKS_I8] = 1, [VKS_U8] = 1, [VKS_BOOL] = 1};
    int64_t shape[MAX_AXES];
    if (tensor.rank < 0 || tensor.rank > MAX_AXES || tensor.dtype > VKS_BOOL) fail("cannot make up this input");
    tensor.bytes = element_bytes[tensor.dtype];
    for (int32_t axis = 0; axis < tensor.rank; axis++) {
        shape[axis] = tensor.shape[axis] >= 0 ? tensor.shape[axis] : axis == 0 ? 1 : SIDE;
        tensor.bytes *= (size_t)shape[axis];
    }
    void *zeros = calloc(1, tensor.bytes);
    tensor.shape = shape;
    tensor.data = zeros;
    check(vks_request_input(request, &tensor));
    free(zeros);
}

static job prepare(vks_engine engine, const char *path) {
    job job;
    vks_spec spec;
    size_t inputs;
    check(vks_spec_from_file(path, &spec));
    check(vks_set(spec, "timeout_ms", "60000"));
    check(vks_set(spec, "cpu_fallback", "true"));
    check(vks_load(engine, path, spec, &job.model));
    check(vks_release(spec));

    check(vks_request_new(&job.request));
    check(vks_input_count(job.model, &inputs));
    for (size_t index = 0; index < inputs; index++) {
        vks_tensor input = VKS_TENSOR_INIT;
        check(vks_input(job.model, index, &input));
        add_input(job.request, input);
    }
    check(vks_infer(job.model, job.request, &job.first));
    return job;
}

/* Floats may differ in their last bits, as work is split and merged differently under load. */
static int agree(vks_tensor one, vks_tensor other) {
    if (one.bytes != other.bytes) return 0;
    if (one.dtype != VKS_F32) return !one.bytes || !memcmp(one.data, other.data, one.bytes);
    const float *ones = one.data;
    const float *others = other.data;
    double error = 0;
    double size = 0;
    for (size_t at = 0; at < one.bytes / sizeof(float); at++) {
        error += (ones[at] - others[at]) * (ones[at] - others[at]);
        size += others[at] * others[at];
    }
    return error <= 1e-8 * size;
}

static void *call(void *argument) {
    const job *job = argument;
    for (int round = 0; round < REQUESTS_PER_THREAD; round++) {
        vks_outputs outputs;
        vks_tensor now = VKS_TENSOR_INIT;
        vks_tensor first = VKS_TENSOR_INIT;
        check(vks_infer(job->model, job->request, &outputs));
        check(vks_output(outputs, 0, &now));
        check(vks_output(job->first, 0, &first));
        if (!agree(now, first)) fail("an answer differs");
        check(vks_release(outputs));
    }
    return NULL;
}

static void finish(job job) {
    vks_report stats;
    const char *name;
    const char *device;
    double answers;
    check(vks_stats(job.model, &stats));
    check(vks_report_text(stats, "/name", &name));
    check(vks_report_text(stats, "/device", &device));
    check(vks_report_number(stats, "/requests/succeeded", &answers));
    printf("%s: %.0f answers on %s\n", name, answers, device);
    const vks_handle handles[] = {stats, job.first, job.request, job.model};
    for (size_t index = 0; index < sizeof handles / sizeof *handles; index++) check(vks_release(handles[index]));
}

int main(int count, char **arguments) {
    const int models = count - 2;
    if (models < 1 || models > MAX_MODELS) fail("usage: threads DEVICE MODEL... (up to 8)");
    vks_options options;
    vks_engine engine;
    check(vks_set_log(VKS_LOG_WARN, print_log, stderr));
    check(vks_options_new(&options));
    check(vks_set(options, "device", arguments[1]));
    check(vks_start(options, &engine));
    check(vks_release(options));

    job jobs[MAX_MODELS];
    pthread_t threads[MAX_MODELS * THREADS_PER_MODEL];
    for (int model = 0; model < models; model++) jobs[model] = prepare(engine, arguments[model + 2]);
    for (int thread = 0; thread < models * THREADS_PER_MODEL; thread++) {
        if (pthread_create(&threads[thread], NULL, call, &jobs[thread % models])) fail("cannot start a thread");
    }
    for (int thread = 0; thread < models * THREADS_PER_MODEL; thread++) pthread_join(threads[thread], NULL);
    for (int model = 0; model < models; model++) finish(jobs[model]);

    vks_report report;
    const char *json;
    check(vks_shutdown(engine, &report));
    check(vks_report_text(report, "", &json));
    printf("shutdown: %s\n", json);
    check(vks_release(report));
    check(vks_release(engine));
    return 0;
}
