/* The C API as a C program meets it. `api CASE DEVICE [ARGUMENT]` runs one case. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rig.h"

static const char *argument;

static void models_describe_themselves_and_answer(void) {
    const vks_engine engine = start("");
    const vks_model model = load(engine, "triple", 3);
    vks_model found;
    vks_tensor tensor = VKS_TENSOR_INIT;
    size_t inputs, outputs;
    OK(vks_input_count(model, &inputs));
    OK(vks_output_count(model, &outputs));
    HOLDS(inputs == 1 && outputs == 1);
    OK(vks_input(model, 0, &tensor));
    HOLDS(!strcmp(tensor.name, "x") && tensor.dtype == VKS_F32 && tensor.rank == 4 && !tensor.data && !tensor.bytes);
    HOLDS(tensor.shape[0] == -1 && tensor.shape[3] == -1);
    OK(vks_output(model, 0, &tensor));
    HOLDS(!strcmp(tensor.name, "y") && !tensor.data);
    FAILS(vks_input(model, 1, &tensor), VKS_INVALID_INPUT, "no input 1");

    OK(vks_find(engine, "triple", &found));
    OK(vks_release(model));
    serves(found, 5, 3);
    FAILS(vks_load(engine, "triple", scaler(2), &(vks_model){0}), VKS_ALREADY_LOADED, "triple");

    /* An answer outlasts its model and its engine. */
    vks_outputs answer;
    OK(vks_infer(found, tagged(9), &answer));
    OK(vks_unload(engine, "triple"));
    FAILS(vks_infer(found, tagged(1), &(vks_outputs){0}), VKS_MODEL_UNAVAILABLE, "unloaded");
    FAILS(vks_find(engine, "triple", &(vks_model){0}), VKS_MODEL_UNAVAILABLE, "triple");
    finish(engine);
    OK(vks_release(found));
    is_scaled(answer, 9, 3);
}

static void options_reach_the_model(void) {
    const vks_engine engine = start("");
    vks_spec spec = scaler(3);
    vks_picture picture;
    vks_model model;
    OK(vks_set(spec, "device", "cpu"));
    OK(vks_set(spec, "output", "y"));
    OK(vks_set(spec, "output", "negated"));
    OK(vks_picture_new(&picture));
    OK(vks_set(picture, "size", "2,1"));
    OK(vks_set(picture, "filter", "pillow_bicubic"));
    OK(vks_set(picture, "center_crop", "3"));
    OK(vks_set(picture, "crop_rounding", "torchvision"));
    OK(vks_set(picture, "mean", "1, 2, 3"));
    OK(vks_set(picture, "scale", "0.5"));
    OK(vks_set(picture, "swap_red_and_blue", "true"));
    OK(vks_set(picture, "channels_last", "true"));
    OK(vks_set(picture, "channels_last", "false"));
    OK(vks_spec_picture(spec, "x", picture));
    OK(vks_load(engine, "pictures", spec, &model));

    const uint8_t pixel[] = {23, 12, 5};
    vks_tensor tensor = {sizeof tensor, "x", VKS_U8, 4, (int64_t[]){1, 1, 1, 3}, pixel, sizeof pixel};
    vks_request request;
    vks_outputs outputs;
    vks_report stats;
    OK(vks_request_new(&request));
    OK(vks_request_input(request, &tensor));
    OK(vks_infer(model, request, &outputs));
    OK(vks_output(outputs, 1, &tensor));
    HOLDS(!strcmp(tensor.name, "negated") && tensor.bytes == 6 * sizeof(float));
    HOLDS(!memcmp(tensor.data, (float[]){-2, -2, -5, -5, -10, -10}, tensor.bytes));
    OK(vks_stats(model, &stats));
    HOLDS(!strcmp(text(stats, "/device"), "cpu"));

    OK(vks_spec_pool(spec = scaler(2), "absent", NULL, 1));
    FAILS(vks_load(engine, "pooled", spec, &model), VKS_INVALID_INPUT, "absent");
    OK(vks_set(spec = scaler(2), "queue_capacity", "0"));
    FAILS(vks_load(engine, "no queue", spec, &model), VKS_INVALID_INPUT, "at least 1 request");
    OK(vks_forget_hangs(engine));
    finish(engine);
}

/* The argument is waifu2x, which takes far longer to load and to run than the time that it is given. */
static void timeouts_are_kept(void) {
    const vks_engine engine = start("");
    vks_spec spec;
    vks_model model;
    OK(vks_spec_from_file(argument, &spec));
    OK(vks_load(engine, "slow", spec, &model));
    OK(vks_set(spec, "timeout_ms", "0"));
    FAILS(vks_load(engine, "late", spec, &(vks_model){0}), VKS_DEADLINE_EXCEEDED, "did not finish");

    enum { SIDE = 128 };
    static float pixels[3 * SIDE * SIDE];
    const vks_tensor tensor = {sizeof tensor, "Input1", VKS_F32, 4, (int64_t[]){1, 3, SIDE, SIDE}, pixels, sizeof pixels};
    vks_request request;
    vks_call running;
    OK(vks_request_new(&request));
    OK(vks_request_input(request, &tensor));
    OK(vks_submit(model, request, &running));
    OK(vks_set(request, "timeout_ms", "0"));
    FAILS(vks_infer(model, request, &(vks_outputs){0}), VKS_DEADLINE_EXCEEDED, "slow");
}

static void a_swap_reaches_old_handles(void) {
    const vks_engine engine = start("");
    const vks_model model = load(engine, "net", 2);
    vks_spec spec;
    vks_model swapped;
    vks_outputs outputs;
    vks_report report;
    OK(vks_spec_from_bytes("<html>", 6, &spec));
    FAILS(vks_swap(engine, "net", spec, &swapped), VKS_INVALID_MODEL, "HTML");
    serves(model, 1, 2);
    OK(vks_set(spec = scaler(3), "version", "17"));
    OK(vks_set(spec, "warm_up", "{\"x\": [1, 3, 2, 2]}"));
    OK(vks_swap(engine, "net", spec, &swapped));
    OK(vks_infer(model, tagged(1), &outputs));
    OK(vks_stats(outputs, &report));
    HOLDS(number(report, "/version") == 17);
    is_scaled(outputs, 1, 3);
    serves(swapped, 2, 3);

    vks_model canary, earlier;
    OK(vks_load_version(engine, "net", scaler(4), &canary));
    serves(canary, 1, 4);
    serves(model, 1, 3);
    OK(vks_set_default_version(engine, "net", 18));
    OK(vks_find_version(engine, "net", 17, &earlier));
    serves(model, 1, 4);
    serves(earlier, 1, 3);
    OK(vks_stats(model, &report));
    HOLDS(number(report, "/version") == 18 && number(report, "/versions/0") == 17);
    FAILS(vks_unload_version(engine, "net", 18), VKS_INVALID_INPUT, "is the default");
    OK(vks_unload_version(engine, "net", 17));
    FAILS(vks_find_version(engine, "net", 17, &earlier), VKS_MODEL_UNAVAILABLE, "no version 17");
    finish(engine);
}

static void a_sequence_keeps_its_state(void) {
    const vks_engine engine = start("");
    const vks_spec spec = scaler(2);
    vks_model model;
    vks_sequence sequence, other;
    vks_request nothing;
    vks_outputs outputs;
    vks_call first, second;
    size_t count;
    FAILS(vks_sequence_open(load(engine, "plain", 2), &sequence), VKS_INVALID_INPUT, "no `state` option");
    OK(vks_set(spec, "output", "y"));
    OK(vks_set(spec, "output", "negated"));
    OK(vks_set(spec, "state", "x,negated"));
    OK(vks_set(spec, "max_sequences", "1"));
    OK(vks_load(engine, "net", spec, &model));
    OK(vks_sequence_open(model, &sequence));
    FAILS(vks_sequence_open(model, &other), VKS_OVERLOADED, "open sequences");
    OK(vks_request_new(&nothing));
    OK(vks_submit(sequence, tagged(1), &first));
    OK(vks_submit(sequence, nothing, &second));
    OK(vks_wait(second, &outputs));
    OK(vks_output_count(outputs, &count));
    HOLDS(count == 1);
    is_scaled(outputs, 1, -2);
    OK(vks_wait(first, &outputs));
    is_scaled(outputs, 1, 2);
    OK(vks_submit(sequence, nothing, &first));
    OK(vks_release(first));
    FAILS(vks_infer(sequence, nothing, &outputs), VKS_SEQUENCE_LOST, "cancelled");
    OK(vks_release(sequence));
    finish(engine);
}

static void hosting_options_reach_the_engine(void) {
    vks_options options;
    vks_engine engine;
    vks_model model;
    vks_report stats;
    OK(vks_options_new(&options));
    OK(vks_set(options, "device", device));
    OK(vks_set(options, "cache_dir", ""));
    OK(vks_set(options, "memory_budget", "500000000"));
    OK(vks_start(options, &engine));
    vks_spec spec = scaler(2);
    OK(vks_set(spec, "lazy", "true"));
    OK(vks_load(engine, "lazy", spec, &model));
    OK(vks_stats(model, &stats));
    HOLDS(!strcmp(text(stats, "/residency"), "registered"));

    /* Only a full batch runs before the delay is over. */
    OK(vks_set(spec = scaler(2), "max_batch", "3"));
    OK(vks_set(spec, "batch_delay_ms", "200000"));
    OK(vks_load(engine, "merged", spec, &model));
    vks_call calls[3];
    vks_outputs outputs;
    for (int at = 0; at < 3; at++) OK(vks_submit(model, tagged(at), &calls[at]));
    for (int at = 0; at < 3; at++) {
        OK(vks_wait(calls[at], &outputs));
        is_scaled(outputs, at, 2);
    }
    OK(vks_stats(model, &stats));
    HOLDS(number(stats, "/batches") == 1 && number(stats, "/rows") == 3 && number(stats, "/max_batch") == 3);
    OK(vks_stats(engine, &stats));
    HOLDS(number(stats, "/devices/0/budget_bytes") == 5e8);

    OK(vks_set(spec = scaler(2), "queue_capacity", "1"));
    OK(vks_load(engine, "narrow", spec, &model));
    const vks_request patient = tagged(5);
    vks_call many[64];
    OK(vks_set(patient, "wait_for_room", "true"));
    OK(vks_set(patient, "priority", "high"));
    for (size_t at = 0; at < COUNT(many); at++) OK(vks_submit(model, patient, &many[at]));
    for (size_t at = 0; at < COUNT(many); at++) {
        OK(vks_wait(many[at], &outputs));
        is_scaled(outputs, 5, 2);
    }
    finish(engine);
}

static void wrong_options_are_refused(void) {
    vks_options options;
    vks_picture picture;
    const vks_spec spec = scaler(2);
    OK(vks_options_new(&options));
    OK(vks_picture_new(&picture));
    FAILS(vks_set(options, "colour", "red"), VKS_INVALID_INPUT, "no option \"colour\"; it has device, tier");
    FAILS(vks_set(options, "device", "cuda"), VKS_INVALID_INPUT, "device: \"cuda\" is not a device");
    FAILS(vks_set(options, "cpu_threads", "-1"), VKS_INVALID_INPUT, "whole number");
    FAILS(vks_set(options, "restarts", "5"), VKS_INVALID_INPUT, "two values");
    FAILS(vks_set(options, "remember_hangs", "yes"), VKS_INVALID_INPUT, "true or false");
    FAILS(vks_set(options, "cache_dir", "\xff"), VKS_INVALID_INPUT, "not UTF-8");
    FAILS(vks_set(spec, "precision", "f64"), VKS_INVALID_INPUT, "f32 or f16");
    const char *times[] = {"", "-1", "nan", "1e99", "3s"};
    for (size_t at = 0; at < COUNT(times); at++) FAILS(vks_set(spec, "timeout_ms", times[at]), VKS_INVALID_INPUT, "milli");
    FAILS(vks_set(picture, "letterbox", "256"), VKS_INVALID_INPUT, "in range");
    FAILS(vks_set(picture, "filter", "bicubic"), VKS_INVALID_INPUT, "pillow_bilinear or pillow_bicubic");
    FAILS(vks_set(picture, "crop_rounding", "up"), VKS_INVALID_INPUT, "transformers or torchvision");
    FAILS(vks_set(picture, "mean", "1,,2"), VKS_INVALID_INPUT, "is not a number");
    FAILS(vks_set(spec, "pad", "x,1"), VKS_INVALID_INPUT, "two values");
    FAILS(vks_set(spec, "warm_up", "x=1x3"), VKS_INVALID_INPUT, "shapes by name");
    FAILS(vks_set(tagged(1), "priority", "urgent"), VKS_INVALID_INPUT, "low or normal or high");

    /* None of that has changed them. */
    vks_engine engine;
    vks_model model;
    OK(vks_set(options, "device", device));
    OK(vks_set(options, "cache_dir", ""));
    OK(vks_start(options, &engine));
    OK(vks_load(engine, "double", spec, &model));
    serves(model, 1, 2);
    OK(vks_set(options, "device", "vulkan:999"));
    FAILS(vks_start(options, &engine), VKS_DEVICE_UNAVAILABLE, "");
    HOLDS(engine == 0);
}

static void bad_models_and_tensors_are_refused(void) {
    const vks_engine engine = start("");
    const vks_model model = load(engine, "double", 2);
    vks_spec spec;
    OK(vks_spec_from_file("absent.onnx", &spec));
    FAILS(vks_load(engine, "absent", spec, &(vks_model){0}), VKS_NOT_FOUND, "absent.onnx");
    OK(vks_spec_from_bytes("<html>", 6, &spec));
    FAILS(vks_load(engine, "page", spec, &(vks_model){0}), VKS_INVALID_MODEL, "HTML");
    FAILS(vks_spec_from_bytes("", SIZE_MAX, &spec), VKS_INVALID_INPUT, "the data");

    vks_request request;
    const double values[2] = {0};
    const vks_tensor good = {sizeof good, "x", VKS_F32, 1, (int64_t[]){2}, values, 8};
    vks_tensor bad;
    OK(vks_request_new(&request));
    FAILS(vks_infer(model, request, &(vks_outputs){0}), VKS_INVALID_INPUT, "\"x\" is missing");
#define REFUSES(change, words) bad = good, bad.change; FAILS(vks_request_input(request, &bad), VKS_INVALID_INPUT, words)
    REFUSES(size = 0, "VKS_TENSOR_INIT");
    REFUSES(size = SIZE_MAX, "VKS_TENSOR_INIT");
    REFUSES(name = NULL, "name is NULL");
    REFUSES(dtype = 0, "input \"x\": 0 is not a dtype");
    REFUSES(rank = -1, "rank is -1");
    REFUSES(shape = NULL, "shape is NULL");
    REFUSES(shape = (int64_t[]){-1}, "out of range");
    REFUSES(shape = (int64_t[]){INT64_MAX}, "too large");
    REFUSES(data = NULL, "data is NULL");
    REFUSES(bytes = 7, "takes 8 bytes, not 7");

    const struct { int32_t dtype; size_t bytes; const char *words; } types[] = {
        {VKS_F16, 4, "type f16"}, {VKS_I64, 16, "type i64"}, {VKS_I32, 8, "type i32"}, {VKS_I8, 2, "type i8"},
        {VKS_U8, 2, "type u8"}, {VKS_BOOL, 2, "type bool"}, {VKS_F64, 16, "type f64"}, {VKS_F32, 8, "shape [2]"}};
    for (size_t at = 0; at < COUNT(types); at++) {
        bad = good, bad.dtype = types[at].dtype, bad.bytes = types[at].bytes;
        OK(vks_request_input(request, &bad));
        FAILS(vks_infer(model, request, &(vks_outputs){0}), VKS_INVALID_INPUT, types[at].words);
    }
    serves(model, 1, 2);
}

static void a_tensor_of_a_later_header_works(void) {
    const vks_model model = load(start(""), "double", 2);
    struct { vks_tensor known; size_t later; } longer = {VKS_TENSOR_INIT, 77};
    longer.known.size = sizeof longer;
    vks_outputs outputs;
    const vks_request request = tagged(1);
    OK(vks_infer(model, request, &outputs));
    OK(vks_output(outputs, 0, &longer.known));
    HOLDS(longer.known.size == sizeof longer && longer.later == 0);
    longer.known.name = "x";
    OK(vks_request_input(request, &longer.known));
    OK(vks_infer(model, request, &outputs));
    is_scaled(outputs, 1, 4);
    longer.later = 1;
    FAILS(vks_request_input(request, &longer.known), VKS_UNSUPPORTED, "later release");
}

/* Every function that takes a handle, with `bad` in each place in turn. */
static void refuses_handle(vks_handle bad, vks_engine engine, vks_model model, const char *words) {
    vks_handle out = 1;
    vks_tensor tensor = VKS_TENSOR_INIT;
    size_t count;
    const vks_status statuses[] = {
        vks_set(bad, "timeout_ms", "1"), bad ? vks_start(bad, &out) : VKS_INVALID_HANDLE, vks_shutdown(bad, NULL),
        vks_forget_hangs(bad), vks_spec_picture(bad, "x", bad), vks_spec_picture(scaler(2), "x", bad),
        vks_spec_pool(bad, "y", NULL, 1), vks_load(bad, "m", scaler(2), &out), vks_load(engine, "m", bad, &out),
        vks_swap(bad, "double", scaler(2), &out), vks_swap(engine, "double", bad, &out),
        vks_load_version(bad, "double", scaler(2), &out), vks_find_version(bad, "double", 1, &out),
        vks_set_default_version(bad, "double", 1), vks_unload_version(bad, "double", 1),
        vks_find(bad, "m", &out), vks_unload(bad, "m"), vks_input_count(bad, &count), vks_input(bad, 0, &tensor),
        vks_output_count(bad, &count), vks_output(bad, 0, &tensor), vks_request_input(bad, &tensor),
        vks_infer(bad, tagged(1), &out), vks_infer(model, bad, &out), vks_submit(bad, tagged(1), &out),
        vks_submit(model, bad, &out), vks_stats(bad, &out), vks_report_text(bad, "", &(const char *){0}),
        vks_report_number(bad, "", &(double){0}), vks_report_count(bad, "", &count)};
    for (size_t at = 0; at < COUNT(statuses); at++) HOLDS(statuses[at] == VKS_INVALID_HANDLE);
    FAILS(vks_forget_hangs(bad), VKS_INVALID_HANDLE, words);
    HOLDS(out == 0);
}

static void null_stale_and_wrong_handles_give_errors(void) {
    const vks_engine engine = start("");
    const vks_model model = load(engine, "double", 2), stale = load(engine, "triple", 3);
    vks_call call;
    vks_outputs outputs;
    OK(vks_release(stale));
    OK(vks_submit(model, tagged(4), &call));
    refuses_handle(0, engine, model, "the handle is 0");
    refuses_handle(stale, engine, model, "has been released");
    refuses_handle(UINT64_MAX, engine, model, "never was one");
    refuses_handle(call, engine, model, "the handle is a vks_call; this needs a vks_engine");
    FAILS(vks_release(0), VKS_INVALID_HANDLE, "is 0");
    FAILS(vks_release(stale), VKS_INVALID_HANDLE, "released");
    FAILS(vks_wait(model, &outputs), VKS_INVALID_HANDLE, "needs a vks_call");
    OK(vks_wait(call, &outputs));
    is_scaled(outputs, 4, 2);
    FAILS(vks_wait(call, &outputs), VKS_INVALID_HANDLE, "released");
    serves(model, 1, 2);
}

static void null_pointers_give_errors(void) {
    const vks_engine engine = start("");
    const vks_model model = load(engine, "double", 2);
    const vks_spec spec = scaler(2);
    const vks_request request = tagged(1);
    vks_handle out, report, call, picture;
    OK(vks_stats(engine, &report));
    OK(vks_submit(model, request, &call));
    OK(vks_picture_new(&picture));
#define REFUSED(call) FAILS(call, VKS_INVALID_INPUT, "is NULL");
    REFUSED(vks_set(spec, NULL, "")) REFUSED(vks_set(spec, "device", NULL))
    REFUSED(vks_options_new(NULL)) REFUSED(vks_start(0, NULL)) REFUSED(vks_picture_new(NULL))
    REFUSED(vks_spec_from_file(NULL, &out)) REFUSED(vks_spec_from_file("", NULL))
    REFUSED(vks_spec_from_bytes(NULL, 1, &out)) REFUSED(vks_spec_from_bytes("", 1, NULL))
    REFUSED(vks_spec_from_ncnn(NULL, 1, "", 1, &out)) REFUSED(vks_spec_from_ncnn("", 1, NULL, 1, &out))
    REFUSED(vks_spec_from_paddle(NULL, 1, "", 1, &out)) REFUSED(vks_spec_from_paddle("", 1, NULL, 1, &out))
    REFUSED(vks_spec_picture(spec, NULL, picture)) REFUSED(vks_spec_pool(spec, NULL, NULL, 0))
    REFUSED(vks_load(engine, NULL, spec, &out)) REFUSED(vks_load(engine, "never", spec, NULL))
    REFUSED(vks_swap(engine, NULL, spec, &out)) REFUSED(vks_swap(engine, "double", spec, NULL))
    REFUSED(vks_find(engine, NULL, &out)) REFUSED(vks_find(engine, "double", NULL)) REFUSED(vks_unload(engine, NULL))
    REFUSED(vks_input_count(model, NULL)) REFUSED(vks_input(model, 0, NULL))
    REFUSED(vks_output_count(model, NULL)) REFUSED(vks_output(model, 0, NULL))
    REFUSED(vks_request_new(NULL)) REFUSED(vks_request_input(request, NULL))
    REFUSED(vks_infer(model, request, NULL)) REFUSED(vks_submit(model, request, NULL)) REFUSED(vks_wait(call, NULL))
    REFUSED(vks_devices(NULL)) REFUSED(vks_stats(engine, NULL))
    REFUSED(vks_report_text(report, NULL, &(const char *){0})) REFUSED(vks_report_text(report, "", NULL))
    REFUSED(vks_report_number(report, "", NULL)) REFUSED(vks_report_count(report, "", NULL))
    FAILS(vks_find(engine, "never", &out), VKS_MODEL_UNAVAILABLE, "never");
}

static void reports_are_read_by_path(void) {
    const vks_engine engine = start("");
    const vks_model model = load(engine, "double", 2);
    vks_report report;
    size_t count;
    serves(model, 1, 2);
    OK(vks_stats(engine, &report));
    const char *health = text(report, "/health");
    HOLDS(!strcmp(text(report, "/models/0/device"), device) && !strcmp(text(report, "/devices/0/id"), device));
    HOLDS(number(report, "/models/0/requests/succeeded") == 1 && number(report, "/models/0/run_time/max_ms") > 0);
    HOLDS(strstr(text(report, ""), "\"name\":\"double\"") && !strcmp(health, "ready"));
    OK(vks_report_count(report, "/models", &count));
    HOLDS(count == 1);
    FAILS(vks_report_count(report, "/health", &count), VKS_INVALID_INPUT, "not a list");
    FAILS(vks_report_number(report, "/health", &(double){0}), VKS_INVALID_INPUT, "not a number");
    FAILS(vks_report_text(report, "/models/1", &health), VKS_NOT_FOUND, "/models/1");
    FAILS(vks_report_text(report, "/models/0/last_failure", &health), VKS_NOT_FOUND, "nothing");

    for (int round = 0; round < 2; round++) {
        OK(vks_shutdown(engine, &report));
        HOLDS(number(report, "/clean") == 1 && number(report, "/models") == 1 && !strcmp(text(report, "/live"), "{}"));
    }
    FAILS(vks_infer(model, tagged(1), &(vks_outputs){0}), VKS_STOPPED, "shut down");
    if (strcmp(device, "cpu")) {
        OK(vks_devices(&report));
        HOLDS(number(report, "/0/index") == 0 && strlen(text(report, "/0/uuid")) == 36);
    }
}

/* Run with no driver. */
static void devices_says_why_there_are_none(void) {
    vks_report report;
    FAILS(vks_devices(&report), VKS_DEVICE_UNAVAILABLE, "Vulkan");
    device = "auto";
    OK(vks_stats(start(""), &report));
    HOLDS(strstr(text(report, "/passed_over/0/reason"), "Vulkan") && !strcmp(text(report, "/devices/0/id"), "cpu"));
}

static vks_engine shared_engine;
static vks_model shared_models[4];

static void *call_a_model(void *number) {
    const int caller = (int)(size_t)number, factor = caller % 4 + 2;
    char name[16];
    snprintf(name, sizeof name, "caller %d", caller);
    FAILS(vks_unload(shared_engine, name), VKS_MODEL_UNAVAILABLE, name);
    for (int round = 0; round < 5; round++) {
        vks_call calls[8];
        vks_outputs outputs;
        for (int at = 0; at < 8; at++) OK(vks_submit(shared_models[caller % 4], tagged(caller * 100 + at), &calls[at]));
        OK(vks_release(calls[7]));
        for (int at = 6; at >= 0; at--) {
            OK(vks_wait(calls[at], &outputs));
            is_scaled(outputs, caller * 100 + at, factor);
        }
        if (caller < 4) {
            serves(load(shared_engine, name, factor + 10), round, factor + 10);
            OK(vks_unload(shared_engine, name));
        }
    }
    HOLDS(strstr(vks_last_error(), name));
    return NULL;
}

static void each_thread_gets_its_own_answers_and_errors(void) {
    pthread_t threads[16];
    shared_engine = start("");
    for (int at = 0; at < 4; at++) shared_models[at] = load(shared_engine, (char[]){(char)('a' + at), 0}, at + 2);
    for (size_t at = 0; at < COUNT(threads); at++) HOLDS(!pthread_create(&threads[at], NULL, call_a_model, (void *)at));
    for (size_t at = 0; at < COUNT(threads); at++) pthread_join(threads[at], NULL);
    HOLDS(!*vks_last_error());
    finish(shared_engine);
}

static void count_ready_models(void *count, int32_t level, const char *message) {
    HOLDS(level <= VKS_LOG_INFO);
    FAILS(vks_set_log(0, NULL, NULL), VKS_INVALID_INPUT, "must not call the library");
    if (strstr(message, "the model is ready") && strstr(message, "model=\"logged\"")) {
        HOLDS(level == VKS_LOG_INFO);
        ++*(int *)count;
    }
}

static void the_log_reaches_its_callback_at_its_level(void) {
    int counts[4] = {0};
    const int32_t levels[] = {VKS_LOG_INFO, VKS_LOG_WARN, VKS_LOG_INFO, VKS_LOG_INFO};
    FAILS(vks_set_log(5, count_ready_models, NULL), VKS_INVALID_INPUT, "not a log level");
    for (int round = 0; round < 4; round++) {
        OK(vks_set_log(levels[round], round == 3 ? NULL : count_ready_models, &counts[round]));
        const vks_engine engine = start("");
        load(engine, "logged", 2);
        finish(engine);
    }
    HOLDS(counts[0] == 1 && counts[1] == 0 && counts[2] == 1 && counts[3] == 0);
}

static void a_copy_with_no_room_is_refused(void) {
    enum { BYTES = 1 << 30 };
    const struct rlimit limit = {BYTES + BYTES / 2, BYTES + BYTES / 2};
    void *const data = calloc(BYTES, 1);
    HOLDS(data && !setrlimit(RLIMIT_AS, &limit));
    const vks_tensor floats = {sizeof floats, "x", VKS_F32, 1, (int64_t[]){BYTES / 4}, data, BYTES};
    const vks_tensor booleans = {sizeof booleans, "x", VKS_BOOL, 1, (int64_t[]){BYTES}, data, BYTES};
    vks_request request;
    OK(vks_request_new(&request));
    FAILS(vks_request_input(request, &floats), VKS_OUT_OF_MEMORY, "no room");
    FAILS(vks_request_input(request, &booleans), VKS_OUT_OF_MEMORY, "no room");
    FAILS(vks_spec_from_bytes(data, BYTES, &(vks_spec){0}), VKS_OUT_OF_MEMORY, "no room");
}

static void a_forked_child_gets_errors(void) {
    const vks_model model = load(start(""), "double", 2);
    const vks_request request = tagged(1);
    int status;
    const pid_t child = fork();
    if (child == 0) {
        alarm(60);
        FAILS(vks_infer(model, request, &(vks_outputs){0}), VKS_STOPPED, "forked");
        FAILS(vks_start(0, &(vks_engine){0}), VKS_STOPPED, "forked");
        FAILS(vks_release(model), VKS_STOPPED, "forked");
        exit(7);
    }
    HOLDS(waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == 7);
    serves(model, 1, 2);
}

#define CASE(name) {#name, name}

int main(int count, char **words) {
    const struct { const char *name; void (*run)(void); } cases[] = {
        CASE(models_describe_themselves_and_answer),
        CASE(options_reach_the_model),
        CASE(timeouts_are_kept),
        CASE(a_swap_reaches_old_handles),
        CASE(a_sequence_keeps_its_state),
        CASE(hosting_options_reach_the_engine),
        CASE(wrong_options_are_refused),
        CASE(bad_models_and_tensors_are_refused),
        CASE(a_tensor_of_a_later_header_works),
        CASE(null_stale_and_wrong_handles_give_errors),
        CASE(null_pointers_give_errors),
        CASE(reports_are_read_by_path),
        CASE(devices_says_why_there_are_none),
        CASE(each_thread_gets_its_own_answers_and_errors),
        CASE(the_log_reaches_its_callback_at_its_level),
        CASE(a_copy_with_no_room_is_refused),
        CASE(a_forked_child_gets_errors),
    };
    HOLDS(count >= 3);
    device = words[2], argument = words[3];
    for (size_t at = 0; at < COUNT(cases); at++) {
        if (!strcmp(cases[at].name, words[1])) return cases[at].run(), 0;
    }
    HOLDS(!"there is such a case");
}
