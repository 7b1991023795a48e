/* vkserve: many neural networks at once on any Vulkan GPU, with a CPU fallback. C99 or C++.
 *
 * Build the library with: cargo rustc --release --lib --no-default-features --features capi --crate-type cdylib
 *
 * Errors   A call returns VKS_OK or the kind of its failure, and vks_last_error() has the message. A call that fails
 *          sets the handle that it would have given to 0.
 * Handles  A handle is a number that is never 0 and never used twice. vks_release() frees any of them, on any thread,
 *          in any order, or never. One that is 0, released or of another kind gives VKS_INVALID_HANDLE.
 * Memory   What you pass in is copied before the call returns. A pointer that you get belongs to the handle that it
 *          came from, and is valid until that is released. No pointer may be NULL unless its comment says so.
 * Text     All text, paths too, is UTF-8 and ends with a zero byte.
 * Threads  Every call may be made on any thread, also with a handle that other threads are using.
 * Exit     The process may exit, and the library may be closed, at any moment: engines stop before drivers do. Only a
 *          Windows DLL needs vks_shutdown() first, and not from DllMain. In a child that was forked after an engine had
 *          started, calls give VKS_STOPPED.
 * Growth   Later releases add functions, option keys, report fields, statuses and types, and fields at the end of
 *          vks_tensor. They change and remove none. Treat an unknown status as a failure.
 */
#ifndef VKSERVE_H
#define VKSERVE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Errors ---- */

typedef int32_t vks_status;
enum {
    VKS_OK = 0,
    VKS_NOT_FOUND = 1,           /* A model's file, or a field of a report, does not exist. */
    VKS_IO = 2,                  /* Reading or writing a file failed. */
    VKS_INVALID_MODEL = 3,       /* The file is not a whole, well-formed model. */
    VKS_UNSUPPORTED = 4,         /* It needs something that vkserve or the device does not have. */
    VKS_INVALID_INPUT = 5,       /* An argument, an option or a tensor is wrong. */
    VKS_ALREADY_LOADED = 6,      /* Another model has this name, or it is being swapped. */
    VKS_MODEL_UNAVAILABLE = 7,   /* The model is not loaded, was unloaded, or has failed. */
    VKS_OVERLOADED = 8,          /* The model's queue is full. Trying again later may succeed. */
    VKS_DEADLINE_EXCEEDED = 9,   /* The call did not finish in the time it was given. */
    VKS_OUT_OF_MEMORY = 10,      /* Memory ran out, or a tensor is over a limit of the device. */
    VKS_DEVICE_UNAVAILABLE = 11, /* The device that was asked for is missing or cannot be used. */
    VKS_DEVICE_LOST = 12,        /* The device failed. It is being rebuilt, and handles stay valid. */
    VKS_STOPPED = 13,            /* The engine has shut down, or this is a forked child. */
    VKS_INTERNAL = 14,           /* A fault in vkserve or in a driver. */
    VKS_INVALID_HANDLE = 15      /* The handle is 0, released, or of another kind. */
};

/* The message of this thread's latest failure, or "". It is valid until this thread's next failure or its end. */
const char *vks_last_error(void);

/* Such as "VKS_NOT_FOUND", and "unknown" for a number that is no status. Never freed. */
const char *vks_status_name(vks_status status);

/* Such as "0.1.0". Never freed. */
const char *vks_version(void);

/* ---- Handles ---- */

typedef uint64_t vks_handle;
typedef vks_handle vks_options; /* The options of an engine. */
typedef vks_handle vks_engine;
typedef vks_handle vks_spec;    /* Where a model comes from, and its options. */
typedef vks_handle vks_picture; /* How an input takes pictures. */
typedef vks_handle vks_model;
typedef vks_handle vks_request; /* The inputs and options of an inference. */
typedef vks_handle vks_call;    /* An inference that has started. */
typedef vks_handle vks_outputs;
typedef vks_handle vks_report;  /* A snapshot, as a tree of named fields. */

/* Frees a handle. Releasing a model does not unload it, and releasing a call cancels it. An engine runs until it and
 * all its models and calls are released, and the last of those releases waits for the shutdown. */
vks_status vks_release(vks_handle handle);

/* Sets an option of a vks_options, vks_spec, vks_picture or vks_request. The keys are listed with each of them. A value
 * is text: "3000", "0.5", "true" or "false", and "1,2,3" for a list. A wrong key or value is refused and changes nothing. */
vks_status vks_set(vks_handle handle, const char *key, const char *value);

/* ---- Engines ---- */

/* Keys:
 *   device               auto (the default), gpu, cpu, vulkan:N or a UUID. Each time adds devices to open.
 *   tier                 portable or matrix: use exactly these kernels. By default each GPU uses its best.
 *   cache_dir            where pipelines and verdicts on hangs are kept, or "" for nowhere. The default is "vkserve" in
 *                        the user's cache folder; on Android there is none.
 *   cache                false is the same as an empty cache_dir
 *   cpu_threads          the most threads that compute on the CPU; one for each core by default
 *   memory_budget        the most bytes that each device reserves; over it, idle models are parked in host memory. By
 *                        default nine tenths of what a GPU has free at the start. The CPU gets three quarters of the
 *                        host's or the container's memory, and an integrated GPU half of it at most.
 *   host_budget          the most bytes of parked weights in host memory; the rest go to disk. No limit by default.
 *   start_timeout_ms     how long the GPUs may take to open; 60000
 *   stall_timeout_ms     how long a GPU may spend on one request before it counts as lost; 60000 on hardware
 *   shutdown_timeout_ms  how long a shutdown or the exit waits for the engine's threads; 10000
 *   restarts             "LIMIT,FIRST_DELAY_MS" for restarting a model or rebuilding a device; "5,50"
 *   remember_hangs       whether to mark a GPU that times out, and avoid the marked ones; false
 *   keep_clocks_up_ms    how long after a request a GPU gets empty work, so that its clocks stay up; 0
 */
vks_status vks_options_new(vks_options *options);

/* Starts an engine, and waits until its devices are open. `options` may be 0 for the defaults, and stays yours. */
vks_status vks_start(vks_options options, vks_engine *engine);

/* Answers every waiting call with VKS_STOPPED, unloads the models, destroys the devices and joins the threads. It may be
 * repeated. Handles must still be released. `report` may be NULL; its fields are clean, models, devices, freed_bytes,
 * refused_requests, stuck_threads, and live, which counts what is left by kind. */
vks_status vks_shutdown(vks_engine engine, vks_report *report);

/* Clears the marks that remember_hangs has led to. */
vks_status vks_forget_hangs(vks_engine engine);

/* ---- Models ---- */

/* A model's file or folder, the contents of a file, or those of an ncnn model's .param and .bin. Keys:
 *   device            which of the engine's devices it may use, spelt as for an engine. cpu works in every engine.
 *   precision         f32 or f16. The default is that of the file's own tensors.
 *   timeout_ms        how long the load may take, even if a driver hangs; 600000
 *   cpu_fallback      whether it moves to the CPU if no GPU loads it in time or its GPU fails for good; true unless
 *                     GPUs alone were asked for
 *   remember_hangs    as for an engine, whose setting is the default
 *   output            a named value of the model. Each time adds one, and they replace the model's own outputs.
 *   warm_up           shapes as JSON, {"x": [1, 3, 224, 224]}. Each time adds a request that runs as the model loads.
 *   queue_capacity    how many requests may wait; 1024
 *   queue_bytes       how many bytes of inputs may wait; 1073741824
 *   max_batch         the most rows of a batch, or 1 to merge nothing; 32
 *   batch_delay_ms    how long a request may wait for others to fill its batch; 0
 *   independent_rows  vouch that no row affects another, where the graph does not show it. If that is wrong, one
 *                     request's data reaches another's answer. false
 *   pad               "INPUT,AXIS,FILL": requests of different lengths merge, filled up at the end of that axis. Set it
 *                     for each input that has the length. The model must ignore what is filled in.
 *   length_buckets    lengths to pad to; only requests of one bucket merge
 *   token_budget      the most rows times padded length in a batch
 *   pinned            whether its weights stay on the device when others need the room; false
 *   lazy              whether the real load waits for the first request; false
 *   replicas          on how many GPUs it is loaded; 1
 *   version           the number that its answers carry. By default a load has 1, and a swap one more than before.
 */
vks_status vks_spec_from_file(const char *path, vks_spec *spec);
vks_status vks_spec_from_bytes(const void *data, size_t bytes, vks_spec *spec);
vks_status vks_spec_from_ncnn(const void *param, size_t param_bytes, const void *bin, size_t bin_bytes, vks_spec *spec);
/* The program is a .pdmodel or a .json. */
vks_status vks_spec_from_paddle(const void *program, size_t program_bytes, const void *params, size_t params_bytes,
                                vks_spec *spec);

/* The device resizes pictures, orders their channels, and computes (pixel - mean) * scale. Keys:
 *   size               "WIDTH,HEIGHT" that the model sees. By default its own if that is fixed, else the picture's.
 *   letterbox          keep the proportions, between bars of this grey, 0 to 255
 *   filter             opencv_bilinear (the default), or pillow_bilinear or pillow_bicubic, which antialias
 *   center_crop        keep the proportions, resize the shorter side to this many pixels, and cut out the middle
 *   crop_rounding      transformers (the default) or torchvision: whose rounding the crop's margins follow
 *   mean, scale        one number, or one for each channel in the model's order; 0 and 1
 *   swap_red_and_blue  whether to exchange the first and third channels; false
 *   channels_last      whether the model's own input is [N,height,width,channel]; false
 */
vks_status vks_picture_new(vks_picture *picture);

/* Makes `input` take VKS_U8 pictures [N,height,width,channel] of any size. `picture` is copied, and stays yours. */
vks_status vks_spec_picture(vks_spec spec, const char *input, vks_picture picture);

/* Makes `output` give one vector for each row in place of its tokens: the mean of those at which the input `mask` is
 * not 0, or the first token if `mask` is NULL. Unless `normalize` is 0, each is divided by its L2 norm. */
vks_status vks_spec_pool(vks_spec spec, const char *output, const char *mask, int32_t normalize);

/* Loads a model under a name that no other model of the engine has, and waits for it. `spec` stays yours. */
vks_status vks_load(vks_engine engine, const char *name, vks_spec spec, vks_model *model);

/* Replaces a model with a new version, and fails no request on the way. Existing handles reach the new version, but only
 * `model` describes it. This waits until the old one's memory is free. If the load fails, nothing changes. */
vks_status vks_swap(vks_engine engine, const char *name, vks_spec spec, vks_model *model);

/* A new handle to the loaded model of this name. */
vks_status vks_find(vks_engine engine, const char *name, vks_model *model);

/* Unloads a model, and waits until its memory is free. Its handles then give VKS_MODEL_UNAVAILABLE until released. */
vks_status vks_unload(vks_engine engine, const char *name);

/* ---- Tensors ---- */

enum { VKS_F32 = 1, VKS_F16 = 2, VKS_I64 = 3, VKS_I32 = 4, VKS_I8 = 5, VKS_U8 = 6, VKS_BOOL = 7, VKS_F64 = 8 };

/* A dense, row-major array, or the description of one. Begin each with `vks_tensor tensor = VKS_TENSOR_INIT;`. */
typedef struct vks_tensor {
    size_t size;          /* sizeof(vks_tensor), which tells a later library what fields your program has */
    const char *name;
    int32_t dtype;        /* VKS_F32 and so on */
    int32_t rank;         /* In a description, -1 if the number of axes is not known. */
    const int64_t *shape; /* In a description, -1 for an axis that varies. May be NULL if there are no axes. */
    const void *data;     /* In native byte order. May be NULL if there are no bytes, as in a description. */
    size_t bytes;
} vks_tensor;

#define VKS_TENSOR_INIT {sizeof(vks_tensor), NULL, 0, 0, NULL, NULL, 0}

/* Describe what a model takes. */
vks_status vks_input_count(vks_model model, size_t *count);
vks_status vks_input(vks_model model, size_t index, vks_tensor *tensor);

/* Given a vks_model, these describe what it gives. Given a vks_outputs, they are the answer itself, in the same order. */
vks_status vks_output_count(vks_handle model_or_outputs, size_t *count);
vks_status vks_output(vks_handle model_or_outputs, size_t index, vks_tensor *tensor);

/* ---- Inference ---- */

/* A request may be sent any number of times, to any model. Keys:
 *   timeout_ms     answer VKS_DEADLINE_EXCEEDED after this long, whatever the model is busy with, or sooner if it
 *                  could not be on time; by default never
 *   priority       low, normal or high, within the model and among the models of its device; normal
 *   wait_for_room  whether to wait if the queue is full, and not get VKS_OVERLOADED; false
 */
vks_status vks_request_new(vks_request *request);

/* Copies `tensor` into the request, in the place of any earlier one of its name. */
vks_status vks_request_input(vks_request request, const vks_tensor *tensor);

/* Runs a request, and waits for its answer. `request` stays yours. */
vks_status vks_infer(vks_model model, vks_request request, vks_outputs *outputs);

/* The same in two steps, so that one thread can have many under way. The first never blocks, and leaves any fault of
 * the request to the second. vks_wait() releases `call` as it begins, so only its timeout can cut the wait short. */
vks_status vks_submit(vks_model model, vks_request request, vks_call *call);
vks_status vks_wait(vks_call call, vks_outputs *outputs);

/* ---- Reports ---- */

/* A list of every Vulkan adapter, usable or not, each with index, name, uuid, kind, driver, api_version, memory_bytes,
 * notes, and either tier or unusable, which says why. VKS_DEVICE_UNAVAILABLE says why Vulkan itself cannot be used. */
vks_status vks_devices(vks_report *report);

/* The state of an engine or a model. It never waits for a device. health is ready, recovering, failed or stopped.
 *   engine   health, devices, passed_over (name and reason of each unused adapter), models, parked_bytes,
 *            spilled_bytes, stuck_threads
 *   device   id, name, adapter, health, tier, notes, queues, memory_bytes, reserved_bytes, peak_reserved_bytes,
 *            budget_bytes, waiting, pipelines, rebuilds, last_failure
 *   model    name, version, health, residency (resident, parked or registered), device, device_name, replicas, tier,
 *            precision, fallbacks (why it is not where or as you asked), operators, weight_bytes, working_bytes, plans,
 *            dispatches, max_batch, unbatchable (why), batches, rows, evictions, page_ins, saturated_batches,
 *            queued, restarts,
 *            last_failure, requests (succeeded, invalid, overloaded, expired, cancelled, failed),
 *            queue_time and run_time (count, total_ms, max_ms)
 *   outputs  version, of the model that gave them
 */
vks_status vks_stats(vks_handle engine_model_or_outputs, vks_report *report);

/* Read a field by its path, such as "/models/0/device"; "" is the whole report. One that is missing or null gives
 * VKS_NOT_FOUND. As text, a field that is not a string is JSON. As a number, false and true are 0 and 1. The count is
 * that of a list's items or an object's fields. */
vks_status vks_report_text(vks_report report, const char *path, const char **text);
vks_status vks_report_number(vks_report report, const char *path, double *number);
vks_status vks_report_count(vks_report report, const char *path, size_t *count);

/* ---- Logging ---- */

enum { VKS_LOG_ERROR = 1, VKS_LOG_WARN = 2, VKS_LOG_INFO = 3, VKS_LOG_DEBUG = 4 };

/* It is called on the library's threads, perhaps on several at once, and never once the exit hook has begun. It must
 * return soon, and must not throw. Calls that it makes into the library are refused. `message` lasts for the call. */
typedef void (*vks_log_callback)(void *user, int32_t level, const char *message);

/* Sends what all engines log, from errors down to `level`, to `callback`; NULL ends that. Without it nothing is logged.
 * Once this returns, the earlier callback is not running and never will. So end it before its code goes away: before
 * your plug-in is closed or your interpreter finalised.
 *
 * Where the library is part of a Rust program, this takes the place of the global `tracing` subscriber, and gives
 * VKS_UNSUPPORTED if the program has one. */
vks_status vks_set_log(int32_t level, vks_log_callback callback, void *user);

#ifdef __cplusplus
}
#endif

#endif
