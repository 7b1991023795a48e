#version 450
// Depthwise convolution and pooling on channels-last images. A thread takes four channels of a few adjacent pixels, and
// reads each input that they share once.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/functions.glsl"
#include "include/portable.glsl"

layout(push_constant) uniform Arguments {
    uint first_group;
    uint flags;
    Address result, image, weights, bias, residual;
    float alpha, beta;
    uint images, channels;
    // The strides of `image` and `weights` count chunks.
    uint image_pixel, image_line, image_batch, weights_tap, result_pixel, residual_pixel;
    uint input_height, input_width, output_height, output_width;
    int top, left;
    // What an average divides by is the part of its window inside these bounds.
    int bottom_bound, right_bound;
} arguments;

#include "include/epilogue.glsl"

const uint DEPTHWISE = 0, MAXIMUM = 1, AVERAGE = 2, AVERAGE_WITH_PADDING = 3;
layout(constant_id = 3) const uint KIND = DEPTHWISE;
layout(constant_id = 4) const int PIXELS = 1;
// How many inputs of a line this thread's windows cover. Windows share inputs only without dilation.
layout(constant_id = 5) const int COVERED = 1;
layout(constant_id = 6) const int KERNEL_HEIGHT = 1;
layout(constant_id = 7) const int KERNEL_WIDTH = 1;
layout(constant_id = 8) const int STRIDE_Y = 1;
layout(constant_id = 9) const int STRIDE_X = 1;
layout(constant_id = 10) const int DILATION_Y = 1;
layout(constant_id = 11) const int DILATION_X = 1;

// Larger windows stay loops.
const bool UNROLLED = KERNEL_HEIGHT * COVERED <= 64;

uint chunk, image_start;
ivec2 corner;
vec4 sums[PIXELS];

// Adds input `column` of line `line` to every window that holds it.
void visit(int line, int column) {
    uvec2 pixel = uvec2(corner + ivec2(column * DILATION_X, line * DILATION_Y));
    bool inside = all(lessThan(pixel, uvec2(arguments.input_width, arguments.input_height)));
    // Padding reads the image's first pixel and drops it: without a branch, all of a thread's loads overlap.
    uint offset = inside ? pixel.y * arguments.image_line + pixel.x * arguments.image_pixel : 0;
    vec4 x = decode_chunk(STORAGE, fetch_chunk(STORAGE, arguments.image, image_start + offset));
    x = mix(vec4(KIND == MAXIMUM ? -INFINITY : 0), x, bvec4(inside));
    [[unroll]] for (int i = 0; i < PIXELS; i++) {
        int tap = column - i * STRIDE_X;
        if (tap < 0 || tap >= KERNEL_WIDTH) continue;
        if (KIND == DEPTHWISE) {
            uint index = (line * KERNEL_WIDTH + tap) * arguments.weights_tap + chunk;
            sums[i] += x * decode_chunk(STORAGE, fetch_chunk(STORAGE, arguments.weights, index));
        } else if (KIND == MAXIMUM) {
            sums[i] = mix(mix(sums[i], x, greaterThan(x, sums[i])), x, is_nan(x));
        } else {
            sums[i] += x;
        }
    }
}

// How many of `taps` positions from `start` lie in `low..high`.
int taps_between(int start, int taps, int dilation, int low, int high) {
    return min(CEIL_DIV(max(high - start, 0), dilation), taps) - min(CEIL_DIV(max(low - start, 0), dilation), taps);
}

void main() {
    uint rest = (arguments.first_group + gl_WorkGroupID.x) * THREADS + gl_LocalInvocationIndex;
    uint chunks = CEIL_DIV(arguments.channels, CHUNK), runs = CEIL_DIV(arguments.output_width, PIXELS);
    chunk = rest % chunks, rest /= chunks;
    uint x = rest % runs * PIXELS, line = rest / runs;
    uint y = line % arguments.output_height, image = line / arguments.output_height;
    if (image >= arguments.images) return;

    image_start = image * arguments.image_batch + chunk;
    corner = ivec2(x, y) * ivec2(STRIDE_X, STRIDE_Y) - ivec2(arguments.left, arguments.top);
    uint channel = chunk * CHUNK, count = arguments.channels - channel;
    vec4 start = KIND == MAXIMUM ? vec4(-INFINITY) : load_bias(channel, count);
    [[unroll]] for (int i = 0; i < PIXELS; i++) sums[i] = start;
    if (UNROLLED) {
        [[unroll]] for (int i = 0; i < KERNEL_HEIGHT * COVERED; i++) visit(i / COVERED, i % COVERED);
    } else {
        [[dont_unroll]] for (int i = 0; i < KERNEL_HEIGHT * COVERED; i++) visit(i / COVERED, i % COVERED);
    }

    [[unroll]] for (int i = 0; i < PIXELS; i++) {
        if (x + i >= arguments.output_width) break;
        if (KIND >= AVERAGE) {
            ivec2 low = KIND == AVERAGE ? ivec2(0) : -ivec2(arguments.left, arguments.top);
            sums[i] /= taps_between(corner.y, KERNEL_HEIGHT, DILATION_Y, low.y, arguments.bottom_bound)
                     * taps_between(corner.x + i * STRIDE_X, KERNEL_WIDTH, DILATION_X, low.x, arguments.right_bound);
        }
        uint pixel = line * arguments.output_width + x + i;
        uvec4 residual = fetch_residual(pixel * arguments.residual_pixel + channel);
        store_result(pixel * arguments.result_pixel + channel, count, activate(sums[i] + decode_floats(STORAGE, residual)));
    }
    report_saturation();
}
