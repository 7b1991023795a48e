// What the kernels that reduce or scale each channel of a channels-last image share. A workgroup takes a block of 32
// channels through a chunk of one image's pixels. A thread takes four channels, which its lane selects, of every
// `SLOTS`th pixel, starting with its slot.

#include "vector_f32.glsl"

layout(push_constant) uniform Arguments {
    uint first_workgroup;
    // A bit for each of the `operands` that is present.
    uint flags;
    Address result;
    Address image;
    // Each kernel says what these are.
    Address operands[4];
    uint pixels;
    uint channels;
    uint chunks;
    uint chunk_pixels;
    // The strides between images and between their rows, in quads: of the result, the image and the first operand.
    uint strides[3][2];
    // The rows that an earlier kernel has written for each image, to the first operand.
    uint partial_rows;
    // The hidden units of a squeeze-and-excite block, or the channels in each group of a GroupNorm.
    uint width;
    // The stride between rows of weights, in quads.
    uint weight_stride;
    // The parameters of up to two functions.
    float parameters[4];
} arguments;

layout(constant_id = 1) const uint STORAGE = F32;
// Set if the channels are known to be a multiple of four, so that every store is one wide access.
layout(constant_id = 4) const bool WHOLE_QUADS = false;

const uint RESULT = 0;
const uint IMAGE = 1;
const uint PARTIALS = 2;

// This must agree with `ChannelKernel::BLOCK`.
const uint BLOCK_CHANNELS = 32;
const uint LANES = BLOCK_CHANNELS / 4;
const uint SLOTS = THREADS / LANES;
// A thread starts this many loads before it uses any.
const uint FETCHES = 8;

shared vec4 slot_sums[THREADS];
shared vec4 block_sums[LANES];

uint thread;
uint slot;
uint image;
uint chunk;
uint block;
// This thread's quad of channels, and how many channels there are from its start on. The latter may be negative.
uint quad;
int channels_left;
// The chunk's pixels. There are none for a thread that has no channels.
uint first_pixel;
uint end_pixel;
uvec4 fetched[FETCHES];

void locate_block() {
    thread = gl_LocalInvocationIndex;
    slot = thread / LANES;
    uint blocks = CEIL_DIV(arguments.channels, BLOCK_CHANNELS);
    uint rest = arguments.first_workgroup + gl_WorkGroupID.x;
    block = rest % blocks;
    chunk = rest / blocks % arguments.chunks;
    image = rest / blocks / arguments.chunks;
    quad = block * LANES + thread % LANES;
    channels_left = int(arguments.channels - 4 * quad);
    first_pixel = chunk * arguments.chunk_pixels;
    end_pixel = channels_left > 0 ? min(first_pixel + arguments.chunk_pixels, arguments.pixels) : 0;
}

// The quad with which `row` of this image starts, in RESULT, IMAGE or PARTIALS.
uint row_start(uint tensor, uint row) {
    return image * arguments.strides[tensor][0] + row * arguments.strides[tensor][1];
}

bool has_operand(uint operand) {
    return (arguments.flags >> operand & 1) != 0;
}

// Loads this thread's channels of an operand that is a vector of f32.
vec4 load_channels(uint operand, float if_absent) {
    if (!has_operand(operand) || channels_left <= 0) return vec4(if_absent);
    return load_floats(F32, Quad(arguments.operands[operand], 4 * quad, 1, channels_left, false));
}

// Starts loading `FETCHES` of this thread's pixels, from `first` on. Those past the chunk's end are zero.
void fetch_pixels(uint first) {
    REPEAT(i, FETCHES) {
        uint pixel = first + i * SLOTS;
        fetched[i] = uvec4(0);
        if (pixel < end_pixel) fetched[i] = fetch_aligned(STORAGE, arguments.image, row_start(IMAGE, pixel) + quad);
    }
}

#define FOR_EACH_FETCH(first) \
    [[dont_unroll]] for (uint first = first_pixel + slot; first < end_pixel; first += FETCHES * SLOTS)

// Stores this thread's channels of one of the result's rows.
void store_channels(uint storage, uint row, vec4 x) {
    uint count = WHOLE_QUADS ? 4 : channels_left;
    store_floats(storage, Quad(arguments.result, 4 * (row_start(RESULT, row) + quad), 1, count, true), x);
}

// Adds up `x` over the threads that have the same channels, and returns the sums to each. They also stay in
// `block_sums`. Contains barriers.
vec4 sum_over_slots(vec4 x) {
    slot_sums[thread] = x;
    barrier();
    if (thread < LANES) {
        REPEAT(i, SLOTS - 1) x += slot_sums[(i + 1) * LANES + thread];
        block_sums[thread] = x;
    }
    barrier();
    return block_sums[thread % LANES];
}

// Returns the sums of this thread's channels over the whole chunk. Contains barriers.
vec4 sum_chunk() {
    vec4 sums = vec4(0);
    FOR_EACH_FETCH(first) {
        fetch_pixels(first);
        REPEAT(i, FETCHES) sums += decode_floats(STORAGE, fetched[i]);
    }
    return sum_over_slots(sums);
}
