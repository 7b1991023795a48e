/* `together DEVICE CACHE_DIR FACES... LINE...` hosts one face detector in three formats and a text classifier at once.
 *   FACES  three models, an .npy of 1x3x240x320, and one with its "scores"
 *   LINE   a model, an .npy of 1x3x48x192, and one with its "softmax_0.tmp_0"
 * Each model is loaded on one thread, asked on several others, and unloaded or left to the shutdown. */
#include <pthread.h>

#include "rig.h"

enum { MODELS = 4, THREADS_PER_MODEL = 4 };

typedef struct {
    float *values;
    size_t bytes;
} array;

typedef struct {
    const char *input_name, *output_name;
    int64_t shape[4];
    array input, expected;
} task;

typedef struct {
    const char *path;
    const task *task;
    vks_model model;
} job;

static vks_engine engine;

/* The elements of an .npy file, which follow a header of a stated length. */
static array read_array(const char *path) {
    unsigned char start[10];
    FILE *file = fopen(path, "rb");
    HOLDS(file && fread(start, sizeof start, 1, file) && !fseek(file, 0, SEEK_END));
    const long first = (long)sizeof start + start[8] + 256 * start[9];
    const size_t bytes = (size_t)(ftell(file) - first);
    const array read = {malloc(bytes), bytes};
    HOLDS(read.values && !fseek(file, first, SEEK_SET) && fread(read.values, bytes, 1, file) && !fclose(file));
    return read;
}

static void *ask(void *argument) {
    const job *job = argument;
    const task *task = job->task;
    const vks_tensor input = {
        sizeof input, task->input_name, VKS_F32, 4, task->shape, task->input.values, task->input.bytes};
    vks_request request;
    vks_outputs outputs;
    vks_tensor output = VKS_TENSOR_INIT;
    OK(vks_request_new(&request));
    OK(vks_request_input(request, &input));
    OK(vks_set(request, "timeout_ms", "3000000"));
    OK(vks_infer(job->model, request, &outputs));
    for (size_t index = 0; !index || strcmp(output.name, task->output_name); index++) {
        OK(vks_output(outputs, index, &output));
    }

    HOLDS(output.bytes == task->expected.bytes);
    double error = 0, size = 0;
    for (size_t at = 0; at < output.bytes / sizeof(float); at++) {
        const double due = task->expected.values[at], off = ((const float *)output.data)[at] - due;
        error += off * off;
        size += due * due;
    }
    HOLDS(error <= 1e-8 * size);
    OK(vks_release(outputs));
    OK(vks_release(request));
    return NULL;
}

static void *host(void *argument) {
    job *job = argument;
    vks_spec spec;
    pthread_t askers[THREADS_PER_MODEL];
    OK(vks_spec_from_file(job->path, &spec));
    OK(vks_set(spec, "cpu_fallback", "false"));
    OK(vks_set(spec, "timeout_ms", "3000000"));
    OK(vks_load(engine, job->path, spec, &job->model));
    OK(vks_release(spec));
    for (size_t at = 0; at < COUNT(askers); at++) HOLDS(!pthread_create(&askers[at], NULL, ask, job));
    for (size_t at = 0; at < COUNT(askers); at++) HOLDS(!pthread_join(askers[at], NULL));
    return NULL;
}

int main(int count, char **words) {
    HOLDS(count == 11);
    device = words[1];
    const task faces = {"input", "scores", {1, 3, 240, 320}, read_array(words[6]), read_array(words[7])};
    const task line = {"x", "softmax_0.tmp_0", {1, 3, 48, 192}, read_array(words[9]), read_array(words[10])};
    job jobs[MODELS] = {{words[3], &faces, 0}, {words[4], &faces, 0}, {words[5], &faces, 0}, {words[8], &line, 0}};
    pthread_t hosts[MODELS];
    engine = start(words[2]);
    for (int at = 0; at < MODELS; at++) HOLDS(!pthread_create(&hosts[at], NULL, host, &jobs[at]));
    for (int at = 0; at < MODELS; at++) HOLDS(!pthread_join(hosts[at], NULL));

    for (int at = 0; at < MODELS; at++) {
        vks_report stats;
        OK(vks_stats(jobs[at].model, &stats));
        HOLDS(number(stats, "/requests/succeeded") == THREADS_PER_MODEL && !strcmp(text(stats, "/device"), device));
        OK(vks_release(stats));
        if (at % 2) OK(vks_unload(engine, jobs[at].path));
    }
    finish(engine);
    for (int at = 0; at < MODELS; at++) OK(vks_release(jobs[at].model));
    const array arrays[] = {faces.input, faces.expected, line.input, line.expected};
    for (size_t at = 0; at < COUNT(arrays); at++) free(arrays[at].values);
    return 0;
}
