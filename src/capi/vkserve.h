/* The C API of vkserve, which runs many neural networks at once on any Vulkan GPU, with a CPU fallback. C99 or C++.
 *
 * Build the library with: cargo rustc --release --lib --no-default-features --features capi --crate-type cdylib
 *
 * Errors   A call returns VKS_OK or an error code, and vks_last_error() then has the message. A call that fails sets
 *          its output handle to 0.
 * Handles  A handle is a number that is never 0 and is never reused. vks_release() frees a handle of any type. You may
 *          release handles on any thread, in any order, or not at all. A handle that is 0, already released or of the
 *          wrong type gives VKS_INVALID_HANDLE.
 * Memory   The library copies what you pass in before the call returns. A pointer that the library returns belongs to
 *          the handle that it came from, and is valid until that handle is released. No pointer may be NULL unless its
 *          comment says so.
 * Text     All text, including paths, is UTF-8 and ends with a zero byte.
 * Threads  Every function is thread-safe, even with a handle that other threads are using.
 * Exit     The process may exit, and the library may be unloaded, at any moment: engines stop before drivers do. Only a
 *          Windows DLL needs vks_shutdown() first, and must not call it from DllMain. In a child process that was forked
 *          after an engine had started, every call gives VKS_STOPPED.
 * ABI      Later releases may add functions, option keys, report fields, status codes, types, and fields at the end of
 *          vks_tensor. They change and remove nothing. Treat an unknown status code as a failure.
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
    VKS_UNSUPPORTED = 4,         /* vkserve or the device lacks something that the call needs. */
    VKS_INVALID_INPUT = 5,       /* An argument, an option or a tensor is wrong. */
    VKS_ALREADY_LOADED = 6,      /* Another model has this name, or is being swapped. */
    VKS_MODEL_UNAVAILABLE = 7,   /* The model is not loaded, was unloaded, or has failed. */
    VKS_OVERLOADED = 8,          /* The model's queue is full. Trying again later may succeed. */
    VKS_DEADLINE_EXCEEDED = 9,   /* The call did not finish in the time it was given. */
    VKS_OUT_OF_MEMORY = 10,      /* Memory ran out, or a tensor is over a limit of the device. */
    VKS_DEVICE_UNAVAILABLE = 11, /* The device that was asked for is missing or cannot be used. */
    VKS_DEVICE_LOST = 12,        /* The device failed and is being rebuilt. Handles stay valid. */
    VKS_STOPPED = 13,            /* The engine has shut down, or this is a forked child. */
    VKS_INTERNAL = 14,           /* A fault in vkserve or in a driver. */
    VKS_INVALID_HANDLE = 15,     /* The handle is 0, released, or of the wrong type. */
    VKS_SEQUENCE_LOST = 16       /* The sequence has ended, and its state is gone. */
};

/* Returns the message of this thread's latest failure, or "". The string is valid until the thread fails again or ends. */
const char *vks_last_error(void);

/* Returns a name such as "VKS_NOT_FOUND", or "unknown" if the number is not a status code. The string is static. */
const char *vks_status_name(vks_status status);

/* Returns the library's version, such as "0.1.0". The string is static. */
const char *vks_version(void);

/* ---- Handles ---- */

typedef uint64_t vks_handle;
typedef vks_handle vks_options; /* The options of an engine. */
typedef vks_handle vks_engine;
typedef vks_handle vks_spec;    /* The source of a model, and its options. */
typedef vks_handle vks_picture; /* The image preprocessing of an input. */
typedef vks_handle vks_model;
typedef vks_handle vks_request; /* The inputs and options of an inference. */
typedef vks_handle vks_call;    /* An inference that has started. */
typedef vks_handle vks_outputs;
typedef vks_handle vks_sequence; /* A series of requests that keeps its model's state. */
typedef vks_handle vks_report;  /* Statistics, as a tree of named fields. */

/* Frees a handle. Releasing a call cancels it, but releasing a model does not unload it. An engine runs until its own
 * handle and those of its models and calls have been released. The last of these releases waits for the shutdown. */
vks_status vks_release(vks_handle handle);

/* Sets an option of a vks_options, vks_spec, vks_picture or vks_request. The keys are listed where each of these is
 * created, and a value after a semicolon there is the default. A value is text: "3000", "0.5", "true" or "false", or
 * "1,2,3" for a list. A number of bytes may have a unit, as in "512MiB". An invalid key or value changes nothing. */
vks_status vks_set(vks_handle handle, const char *key, const char *value);

/* ---- Engines ---- */

/* Creates the options of an engine. Keys:
 *   device               auto (the default), gpu, cpu, vulkan:N or a UUID. Each call adds devices to open.
 *   tier                 portable, matrix or hopper: use only these kernels. By default each GPU uses its best.
 *   cache_dir            the folder for compiled pipelines and for the record of GPUs that hang, or "" for none. The
 *                        default is "vkserve" in the user's cache folder. Android has no default.
 *   cache                false has the same effect as an empty cache_dir; true
 *   cpu_threads          the most threads that compute on the CPU; one for each core
 *   memory_budget        the most bytes that each device reserves. Beyond that, idle models are evicted and parked in
 *                        host memory. By default a GPU gets nine tenths of what is free at the start, the CPU three
 *                        quarters of the machine's or the container's memory, and an integrated GPU at most half of it.
 *   host_budget          the most bytes of parked weights in host memory, beyond which they spill to disk; no limit
 *   start_timeout_ms     how long the GPUs may take to open; 60000
 *   stall_timeout_ms     how long a call to its driver may take before a GPU counts as lost; 60000 on hardware
 *   shutdown_timeout_ms  how long a shutdown or the process's exit waits for the engine's threads; 10000
 *   restarts             "LIMIT,FIRST_DELAY_MS": how many times in a row a model is restarted or a device rebuilt, and
 *                        the first backoff; "5,50"
 *   remember_hangs       true records a GPU that times out, and avoids the recorded GPUs; false
 *   keep_clocks_up_ms    how long after a request a GPU gets empty work, so that its clocks stay high; 0
 *   tune_kernels         false stops an idle GPU from measuring which tiles make its kernels fastest; true
 */
vks_status vks_options_new(vks_options *options);

/* Starts an engine, and waits until its devices are open. `options` may be 0 for the defaults. It is not released. */
vks_status vks_start(vks_options options, vks_engine *engine);

/* Answers every waiting call with VKS_STOPPED, unloads the models, destroys the devices and joins the threads. You may
 * call this more than once, and must still release the handles. `report` may be NULL. Its fields are clean, models,
 * devices, freed_bytes, refused_requests, stuck_threads, and live, which counts the remaining objects by kind. */
vks_status vks_shutdown(vks_engine engine, vks_report *report);

/* Clears the record of hanging GPUs that the option remember_hangs keeps. */
vks_status vks_forget_hangs(vks_engine engine);

/* ---- Models ---- */

/* These create a spec from a model's file or folder, from the contents of a file, or from the contents of an ncnn or
 * Paddle model's two files. Keys:
 *   device            the devices that the model may use, written as for an engine. cpu works in every engine.
 *   precision         f32 or f16. The default is the precision of the file's own tensors.
 *   weights           file (the default), int8 or int4. The last two quantise a float model's matrices as it loads.
 *   timeout_ms        how long the load may take, even if a driver hangs; 600000
 *   cpu_fallback      true moves the model to the CPU if no GPU loads it in time or its GPU fails for good; true,
 *                     unless only GPUs were asked for
 *   remember_hangs    as for an engine; the engine's setting
 *   output            the name of any value in the model. Each call adds one, and they replace the model's own outputs.
 *   warm_up           shapes as JSON, {"x": [1, 3, 224, 224]}. Each call adds a request that runs during the load.
 *   truncate          false refuses a text that has more tokens than its model takes, where true cuts it; true
 *   queue_capacity    how many requests may wait; 1024
 *   queue_bytes       how many bytes of inputs may wait; 1073741824
 *   max_batch         the most rows in a batch, or 1 to turn dynamic batching off; 32, or 1024 for a checkpoint
 *   batch_delay_ms    how long a request may wait for others to fill its batch; 0
 *   independent_rows  true declares that no row affects another, where the graph does not prove it. If that is wrong,
 *                     one request's data reaches another request's outputs; false
 *   pad               "INPUT,AXIS,FILL": pad the end of that axis, so that requests of different lengths share a batch.
 *                     Set this for each input that has the length. The model must ignore the padding.
 *   length_buckets    the lengths to pad to. Only requests of one bucket share a batch.
 *   token_budget      the most rows times padded length in a batch
 *   state             "INPUT,OUTPUT": in a sequence, feed that input from that output of the step before. Each call adds one.
 *   max_sequences     how many sequences may be open; 4096
 *   sequence_idle_timeout_ms   how long a sequence may have no step before it ends; 60000
 *   sequence_drain_timeout_ms  how long open sequences may go on with a version that has been replaced; 30000
 *   pinned            true keeps the weights on the device when other models need the memory; false
 *   lazy              true delays the real load until the first request; false
 *   replicas          the number of GPUs to load the model on; 1
 *   version           the version's number; 1 for a model's first, and later one more than the highest loaded
 */
vks_status vks_spec_from_file(const char *path, vks_spec *spec);
vks_status vks_spec_from_bytes(const void *data, size_t bytes, vks_spec *spec);
vks_status vks_spec_from_ncnn(const void *param, size_t param_bytes, const void *bin, size_t bin_bytes, vks_spec *spec);
/* `program` is the contents of a .pdmodel or a .json, and `params` those of the .pdiparams. */
vks_status vks_spec_from_paddle(const void *program, size_t program_bytes, const void *params, size_t params_bytes,
                                vks_spec *spec);

/* Creates image preprocessing, which runs on the model's device: it resizes an image, reorders its channels, and computes
 * (pixel - mean) * scale. Keys:
 *   size               the "WIDTH,HEIGHT" that the model sees; the model's own if that is fixed, else the image's
 *   letterbox          keep the aspect ratio, and pad with bars of this grey, from 0 to 255
 *   filter             opencv_bilinear (the default), or pillow_bilinear or pillow_bicubic, which antialias
 *   center_crop        keep the aspect ratio, resize the shorter side to this many pixels, and crop the centre
 *   crop_rounding      transformers (the default) or torchvision: the library whose rounding the crop follows
 *   mean, scale        one number, or one for each channel in the model's order; 0 and 1
 *   swap_red_and_blue  true exchanges the first and third channels; false
 *   channels_last      true if the model's own input is NHWC and not NCHW; false
 */
vks_status vks_picture_new(vks_picture *picture);

/* Makes `input` take VKS_U8 images [N,height,width,channel] of any size. `picture` is copied, and is not released. */
vks_status vks_spec_picture(vks_spec spec, const char *input, vks_picture picture);

/* Makes `output` give one embedding for each row: the mean of the tokens at which the input `mask` is not 0, or the first
 * token if `mask` is NULL. Unless `normalize` is 0, each embedding is divided by its L2 norm. */
vks_status vks_spec_pool(vks_spec spec, const char *output, const char *mask, int32_t normalize);

/* Loads a model under a name that no other model of the engine has, and waits for the load. `spec` is not released. */
vks_status vks_load(vks_engine engine, const char *name, vks_spec spec, vks_model *model);

/* Hot-swaps a model's default version without failing a request, and waits until the old version's memory is free.
 * Existing handles reach the new version, but only `model` describes its tensors. If the load fails, nothing changes. */
vks_status vks_swap(vks_engine engine, const char *name, vks_spec spec, vks_model *model);

/* Returns a new handle to the loaded model of this name. */
vks_status vks_find(vks_engine engine, const char *name, vks_model *model);

/* Unloads a model, and waits until its memory is free. Requests on its handles then give VKS_MODEL_UNAVAILABLE. */
vks_status vks_unload(vks_engine engine, const char *name);

/* Loads a further version of a loaded model beside its others, or in place of the one with the same number. The requests
 * and statistics of `model` are that version's alone. Other handles still reach the default version. */
vks_status vks_load_version(vks_engine engine, const char *name, vks_spec spec, vks_model *model);

/* Returns a new handle for one loaded version of a model. */
vks_status vks_find_version(vks_engine engine, const char *name, uint64_t version, vks_model *model);

/* Chooses the loaded version that the handles from vks_load, vks_swap and vks_find reach. */
vks_status vks_set_default_version(vks_engine engine, const char *name, uint64_t version);

/* Unloads a version other than the default once it has answered its requests, and waits until its memory is free. */
vks_status vks_unload_version(vks_engine engine, const char *name, uint64_t version);

/* ---- Tensors ---- */

enum { VKS_F32 = 1, VKS_F16 = 2, VKS_I64 = 3, VKS_I32 = 4, VKS_I8 = 5, VKS_U8 = 6, VKS_BOOL = 7, VKS_F64 = 8 };

/* A dense, row-major array, or the description of one. Initialise each with `vks_tensor tensor = VKS_TENSOR_INIT;`. */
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

/* These describe a model's inputs. */
vks_status vks_input_count(vks_model model, size_t *count);
vks_status vks_input(vks_model model, size_t index, vks_tensor *tensor);

/* Given a vks_model, these describe its outputs. Given a vks_outputs, they return the output tensors, in the same order. */
vks_status vks_output_count(vks_handle model_or_outputs, size_t *count);
vks_status vks_output(vks_handle model_or_outputs, size_t index, vks_tensor *tensor);

/* ---- Inference ---- */

/* Creates a request, which may be sent any number of times and to any model. Keys:
 *   timeout_ms     fail with VKS_DEADLINE_EXCEEDED after this long, even if the model is busy, or sooner if the request
 *                  cannot finish in time; no timeout
 *   priority       low, normal or high, within the model and among the models of its device; normal
 *   wait_for_room  true waits if the queue is full, instead of failing with VKS_OVERLOADED; false
 */
vks_status vks_request_new(vks_request *request);

/* Copies `tensor` into the request, replacing any earlier input of the same name. */
vks_status vks_request_input(vks_request request, const vks_tensor *tensor);

/* Runs a request, and waits for its outputs. `request` is not released. */
vks_status vks_infer(vks_model model, vks_request request, vks_outputs *outputs);

/* These run a request in two steps, so that one thread can have many in flight. vks_submit() never blocks, and an invalid
 * request is reported by vks_wait(). vks_wait() releases `call` first, so only the request's timeout can end its wait. */
vks_status vks_submit(vks_model model, vks_request request, vks_call *call);
vks_status vks_wait(vks_call call, vks_outputs *outputs);

/* Opens a sequence with the states that the model's spec names, or else with a decoder's KV cache. Pass it to vks_infer() or
 * vks_submit() in place of a model. Its steps run in the order of those calls, and neither give nor get the states. A step
 * that fails leaves the state as it was, and fails the steps behind it. Releasing a step's call ends the sequence. */
vks_status vks_sequence_open(vks_model model, vks_sequence *sequence);

/* ---- Reports ---- */

/* Lists every Vulkan adapter, usable or not. Each has index, name, uuid, kind, driver, api_version, memory_bytes, notes,
 * and either its tier or the reason why it is unusable. If Vulkan cannot be used, this gives VKS_DEVICE_UNAVAILABLE. */
vks_status vks_devices(vks_report *report);

/* Returns the statistics of an engine, a model or outputs, without waiting for any device. The fields are below. A health
 * is ready, recovering, failed or stopped.
 *   engine   health, devices, passed_over (name and reason of each unused adapter), models, parked_bytes,
 *            spilled_bytes, stuck_threads
 *   device   id, name, adapter, health, tier, notes, queues, memory_bytes, reserved_bytes, peak_reserved_bytes,
 *            budget_bytes, waiting, pipelines, rebuilds, last_failure
 *   model    name, version (the default), versions (all that are loaded), health,
 *            residency (resident, parked or registered), device, device_name, replicas, tier,
 *            precision, fallbacks (why it does not run where or as you asked), operators, weight_bytes, working_bytes,
 *            plans, dispatches, max_batch, unbatchable (why it is not batched), batches, rows, evictions, page_ins,
 *            saturated_batches, queued, sequences, state_bytes, restarts, last_failure,
 *            requests (succeeded, invalid, overloaded, expired, cancelled, failed),
 *            queue_time and run_time (count, total_ms, max_ms)
 *   outputs  version (of the model that gave them)
 */
vks_status vks_stats(vks_handle engine_model_or_outputs, vks_report *report);

/* These read a field by its path, such as "/models/0/device". The path "" is the whole report. A field that is missing or
 * null gives VKS_NOT_FOUND. As text, a field that is not a string is JSON. As a number, false and true are 0 and 1. The
 * count is the number of a list's items or of an object's fields. */
vks_status vks_report_text(vks_report report, const char *path, const char **text);
vks_status vks_report_number(vks_report report, const char *path, double *number);
vks_status vks_report_count(vks_report report, const char *path, size_t *count);

/* ---- Logging ---- */

enum { VKS_LOG_ERROR = 1, VKS_LOG_WARN = 2, VKS_LOG_INFO = 3, VKS_LOG_DEBUG = 4 };

/* The callback runs on the library's threads, possibly on several at once, but never after the exit hook has begun. It
 * must return quickly and must not throw. Any call from it into the library fails. `message` is valid during the call. */
typedef void (*vks_log_callback)(void *user, int32_t level, const char *message);

/* Sends the log of all engines, from errors down to `level`, to `callback`. NULL turns logging off, which is the default.
 * When this returns, the previous callback is not running and will not run again. Pass NULL before the callback's code
 * goes away, such as before your plug-in is unloaded or your interpreter is finalised.
 *
 * If the library is part of a Rust program, this installs the global `tracing` subscriber, and gives VKS_UNSUPPORTED if
 * the program already has one. */
vks_status vks_set_log(int32_t level, vks_log_callback callback, void *user);

#ifdef __cplusplus
}
#endif

#endif
