#version 450
// Depthwise convolution without dilation. A workgroup takes 32 channels of a tile of pixels. It copies the tile's
// inputs, its padding and the weights to shared memory in one round of loads, so the sums need no bounds checks.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/sliding_window.glsl"

// The most input pixels that a tile may have. This is a multiple of `FETCH_PIXELS`.
layout(constant_id = 3) const uint CAPACITY = 128;
// The quads in one load from global memory: 2 if rows of f16 are aligned to 16 bytes, and otherwise 1.
layout(constant_id = 10) const uint FETCH_QUADS = 1;

const uint PIXEL_QUADS = 8;
const uint PIXEL_THREADS = PIXEL_QUADS / FETCH_QUADS;
// The pixels, or the taps of the weights, that the workgroup fetches with one load in each thread.
const uint FETCH_PIXELS = THREADS / PIXEL_THREADS;
const uint IMAGE_FETCHES = CAPACITY / FETCH_PIXELS;
const uint TAPS = KERNEL_HEIGHT * KERNEL_WIDTH;
const uint WEIGHT_FETCHES = CEIL_DIV(TAPS, FETCH_PIXELS);
const uint STAGED_QUADS = (CAPACITY + TAPS) * PIXEL_QUADS;

// The array that suits `STORAGE` holds the input pixels, followed by the weights.
shared uvec2 staged_halves[STORAGE == F16 ? STAGED_QUADS : 1];
shared uvec4 staged_floats[STORAGE == F16 ? 1 : STAGED_QUADS];

uint image;
uint first_quad;
uvec2 tile_origin;
// The pixels from one staged row to the next. An odd number puts neighbouring rows in different banks.
uint pitch;

// Returns `dividend / divisor` for a dividend below 2^16, in far fewer instructions than an integer division.
uint divide_small(uint dividend, uint divisor) {
    return uint((float(dividend) + 0.5) * (1.0 / float(divisor)));
}

void locate_tile() {
    uvec2 tile = uvec2(arguments.tile_groups * PIXELS, arguments.tile_rows);
    uvec2 tiles = CEIL_DIV(uvec2(arguments.output_width, arguments.output_height), tile);
    uint blocks = CEIL_DIV(arguments.channels, 4 * PIXEL_QUADS);
    uint rest = arguments.first_workgroup + gl_WorkGroupID.x;
    first_quad = rest % blocks * PIXEL_QUADS;
    rest /= blocks;
    tile_origin = uvec2(rest % tiles.x, rest / tiles.x % tiles.y) * tile;
    image = rest / tiles.x / tiles.y;
}

uvec4 fetch_quads(Address base, uint quad) {
    return FETCH_QUADS == 2 ? WordQuads(base).at[quad / 2] : fetch_aligned(STORAGE, base, quad);
}

void stage_quads(uint at, uvec4 fetched) {
    if (STORAGE != F16) {
        staged_floats[at] = fetched;
        return;
    }
    staged_halves[at] = fetched.xy;
    if (FETCH_QUADS == 2) staged_halves[at + 1] = fetched.zw;
}

vec4 staged_quad(uint at) {
    return STORAGE == F16 ? unpack_f16(staged_halves[at]) : uintBitsToFloat(staged_floats[at]);
}

void stage_tile() {
    ivec2 strides = ivec2(STRIDE_X, STRIDE_Y);
    ivec2 first = ivec2(tile_origin) * strides - ivec2(arguments.left, arguments.top);
    ivec2 extent = ivec2(arguments.tile_groups * PIXELS - 1, arguments.tile_rows - 1) * strides
                 + ivec2(KERNEL_WIDTH, KERNEL_HEIGHT);
    pitch = extent.x | 1;
    uint thread = gl_LocalInvocationIndex;
    uint quad = first_quad + thread % PIXEL_THREADS * FETCH_QUADS;
    bool has_channels = 4 * quad < arguments.channels;
    ivec2 image_size = has_channels ? ivec2(arguments.input_width, arguments.input_height) : ivec2(0);
    uvec2 end = uvec2(clamp(first + extent, ivec2(0), image_size));

    uvec4 weights[WEIGHT_FETCHES];
    [[unroll]] for (uint i = 0; i < WEIGHT_FETCHES; i++) {
        uint tap = thread / PIXEL_THREADS + i * FETCH_PIXELS;
        weights[i] = uvec4(0);
        if (has_channels && tap < TAPS) weights[i] = fetch_quads(arguments.weights, tap * arguments.tap_stride + quad);
    }
    uvec4 inputs[IMAGE_FETCHES];
    uint image_start = image * arguments.image_stride + quad;
    [[unroll]] for (uint i = 0; i < IMAGE_FETCHES; i++) {
        uint at = thread / PIXEL_THREADS + i * FETCH_PIXELS;
        uint row = divide_small(at, pitch);
        uvec2 pixel = uvec2(first) + uvec2(at - row * pitch, row);
        uint index = image_start + pixel.y * arguments.row_stride + pixel.x * arguments.pixel_stride;
        inputs[i] = uvec4(0);
        if (all(lessThan(pixel, end))) inputs[i] = fetch_quads(arguments.image, index);
    }

    [[unroll]] for (uint i = 0; i < IMAGE_FETCHES; i++) stage_quads((i * THREADS + thread) * FETCH_QUADS, inputs[i]);
    [[unroll]] for (uint i = 0; i < WEIGHT_FETCHES; i++) {
        uint at = CAPACITY * PIXEL_QUADS + (i * THREADS + thread) * FETCH_QUADS;
        if (at < STAGED_QUADS) stage_quads(at, weights[i]);
    }
}

// Adds one row of the kernel to the sums. The arguments are this thread's first staged quad of each operand.
void accumulate_row(uint first_input, uint first_weight) {
    vec4 inputs[INPUT_COLUMNS];
    [[unroll]] for (int i = 0; i < INPUT_COLUMNS; i++) inputs[i] = staged_quad(first_input + i * PIXEL_QUADS);
    [[unroll]] for (int tap = 0; tap < KERNEL_WIDTH; tap++) {
        vec4 weight = staged_quad(first_weight + tap * PIXEL_QUADS);
        [[unroll]] for (int i = 0; i < PIXELS; i++) sums[i] += inputs[i * STRIDE_X + tap] * weight;
    }
}

void main() {
    locate_tile();
    uint lane = gl_LocalInvocationIndex % PIXEL_QUADS;
    uint channel = 4 * (first_quad + lane);
    vec4 bias = channel < arguments.channels ? load_bias(channel, arguments.channels - channel) : vec4(0);
    stage_tile();
    barrier();

    uint slot = gl_LocalInvocationIndex / PIXEL_QUADS;
    uint group = divide_small(slot, arguments.tile_rows);
    uvec2 in_tile = uvec2(group * PIXELS, slot - group * arguments.tile_rows);
    uvec2 pixel = tile_origin + in_tile;
    bool is_inside = pixel.x < arguments.output_width && pixel.y < arguments.output_height;
    if (group >= arguments.tile_groups || !is_inside || channel >= arguments.channels) return;

    [[unroll]] for (int i = 0; i < PIXELS; i++) sums[i] = bias;
    uint first_input = (in_tile.y * STRIDE_Y * pitch + in_tile.x * STRIDE_X) * PIXEL_QUADS + lane;
    uint first_weight = CAPACITY * PIXEL_QUADS + lane;
    [[dont_unroll]] for (int row = 0; row < KERNEL_HEIGHT; row++) {
        accumulate_row(first_input + row * pitch * PIXEL_QUADS, first_weight + row * KERNEL_WIDTH * PIXEL_QUADS);
    }

    uint first_pixel = (image * arguments.output_height + pixel.y) * arguments.output_width + pixel.x;
    finish_pixels(first_pixel, arguments.output_width - pixel.x, channel);
}
