/* Checks, and a small model whose answers are known exactly. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "vkserve.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define HOLDS(condition) check((condition) ? 1 : 0, #condition, __FILE__, __LINE__)
#define OK(call) HOLDS((call) == VKS_OK)
#define FAILS(call, status, words) HOLDS((call) == (status) && strstr(vks_last_error(), words))

enum { ELEMENTS = 3 * 2 * 2 };

static const char *device;

static inline void check(int holds, const char *what, const char *file, int line) {
    if (holds) return;
    fprintf(stderr, "%s:%d: %s\nthe latest error: %s\n", file, line, what, vks_last_error());
    _Exit(1);
}

static inline const char *text(vks_report report, const char *path) {
    const char *found;
    OK(vks_report_text(report, path, &found));
    return found;
}

static inline double number(vks_report report, const char *path) {
    double found;
    OK(vks_report_number(report, path, &found));
    return found;
}

static inline vks_engine start(const char *cache_dir) {
    vks_options options;
    vks_engine engine;
    OK(vks_options_new(&options));
    OK(vks_set(options, "device", device));
    OK(vks_set(options, "cache_dir", cache_dir));
    OK(vks_set(options, "start_timeout_ms", "600000"));
    OK(vks_set(options, "shutdown_timeout_ms", "200000"));
    OK(vks_start(options, &engine));
    OK(vks_release(options));
    return engine;
}

/* Shuts the engine down, checks that nothing of it is left, and releases it. */
static inline void finish(vks_engine engine) {
    vks_report report;
    OK(vks_shutdown(engine, &report));
    HOLDS(number(report, "/clean") == 1);
    OK(vks_release(report));
    OK(vks_release(engine));
}

/* y = factor * x, by way of negated = -x. */
static inline vks_spec scaler(int factor) {
    char param[200];
    vks_spec spec;
    snprintf(param, sizeof param,
             "7767517\n3 3\nInput in 0 1 x 0=2 1=2 2=3\nBinaryOp negate 1 1 x negated 0=2 1=1 2=-1.0\n"
             "BinaryOp scale 1 1 negated y 0=2 1=1 2=-%d.0\n", factor);
    OK(vks_spec_from_ncnn(param, strlen(param), NULL, 0, &spec));
    return spec;
}

static inline vks_model load(vks_engine engine, const char *name, int factor) {
    const vks_spec spec = scaler(factor);
    vks_model model;
    OK(vks_load(engine, name, spec, &model));
    OK(vks_release(spec));
    return model;
}

/* A request whose values no other tag has. */
static inline vks_request tagged(int tag) {
    float values[ELEMENTS];
    for (int at = 0; at < ELEMENTS; at++) values[at] = (float)(tag + at);
    const vks_tensor tensor = {sizeof tensor, "x", VKS_F32, 4, (int64_t[]){1, 3, 2, 2}, values, sizeof values};
    vks_request request;
    OK(vks_request_new(&request));
    OK(vks_request_input(request, &tensor));
    return request;
}

/* Checks and releases an answer. */
static inline void is_scaled(vks_outputs outputs, int tag, int factor) {
    vks_tensor y = VKS_TENSOR_INIT;
    OK(vks_output(outputs, 0, &y));
    HOLDS(!strcmp(y.name, "y") && y.dtype == VKS_F32 && y.bytes == ELEMENTS * sizeof(float));
    HOLDS(y.rank == 4 && !memcmp(y.shape, ((int64_t[]){1, 3, 2, 2}), 4 * sizeof(int64_t)));
    for (int at = 0; at < ELEMENTS; at++) HOLDS(((const float *)y.data)[at] == (float)((tag + at) * factor));
    OK(vks_release(outputs));
}

static inline void serves(vks_model model, int tag, int factor) {
    const vks_request request = tagged(tag);
    vks_outputs outputs;
    OK(vks_infer(model, request, &outputs));
    is_scaled(outputs, tag, factor);
    OK(vks_release(request));
}
