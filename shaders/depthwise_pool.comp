#version 450
// Depthwise convolution and pooling on channels-last images. A thread takes four channels of a few adjacent pixels, and
// reads each input that they share once.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/sliding_window.glsl"

const uint DEPTHWISE = 0;
const uint MAXIMUM = 1;
const uint AVERAGE = 2;
const uint AVERAGE_WITH_PADDING = 3;
layout(constant_id = 3) const uint KIND = DEPTHWISE;
layout(constant_id = 10) const int DILATION_Y = 1;
layout(constant_id = 11) const int DILATION_X = 1;

// A larger window is a loop over its rows, and a longer row is a loop too.
const int MAX_UNROLLED = 64;

uint vector;
uint image_start;
ivec2 window_origin;

// Adds the input at `row` and `column`, counted from the window's origin, to every window that contains it.
void accumulate(int row, int column) {
    uvec2 pixel = uvec2(window_origin + ivec2(column * DILATION_X, row * DILATION_Y));
    bool inside = all(lessThan(pixel, uvec2(arguments.input_width, arguments.input_height)));
    // In the padding, the image's first pixel is loaded and discarded. Without a branch, all of a thread's loads
    // overlap.
    uint offset = inside ? pixel.y * arguments.row_stride + pixel.x * arguments.pixel_stride : 0;
    vec4 x = decode_vector(STORAGE, fetch_vector(STORAGE, arguments.image, image_start + offset));
    x = mix(vec4(KIND == MAXIMUM ? -INFINITY : 0), x, bvec4(inside));
    [[unroll]] for (int i = 0; i < PIXELS; i++) {
        int tap = column - i * STRIDE_X;
        if (tap < 0 || tap >= KERNEL_WIDTH) continue;
        if (KIND == DEPTHWISE) {
            uint index = (row * KERNEL_WIDTH + tap) * arguments.tap_stride + vector;
            sums[i] += x * decode_vector(STORAGE, fetch_vector(STORAGE, arguments.weights, index));
        } else if (KIND == MAXIMUM) {
            sums[i] = mix(mix(sums[i], x, greaterThan(x, sums[i])), x, is_nan(x));
        } else {
            sums[i] += x;
        }
    }
}

void accumulate_row(int row) {
    if (INPUT_COLUMNS <= MAX_UNROLLED) {
        [[unroll]] for (int column = 0; column < INPUT_COLUMNS; column++) accumulate(row, column);
    } else {
        [[dont_unroll]] for (int column = 0; column < INPUT_COLUMNS; column++) accumulate(row, column);
    }
}

// Counts how many of `taps` positions from `start` lie in `low..high`.
int taps_between(int start, int taps, int dilation, int low, int high) {
    return min(CEIL_DIV(max(high - start, 0), dilation), taps) - min(CEIL_DIV(max(low - start, 0), dilation), taps);
}

void main() {
    uint rest = (arguments.first_workgroup + gl_WorkGroupID.x) * THREADS + gl_LocalInvocationIndex;
    uint vectors = CEIL_DIV(arguments.channels, VECTOR_WIDTH);
    uint pixel_groups = CEIL_DIV(arguments.output_width, PIXELS);
    vector = rest % vectors;
    rest /= vectors;
    uint x = rest % pixel_groups * PIXELS;
    uint row = rest / pixel_groups;
    uint y = row % arguments.output_height;
    uint image = row / arguments.output_height;
    if (image >= arguments.images) return;

    image_start = image * arguments.image_stride + vector;
    window_origin = ivec2(x, y) * ivec2(STRIDE_X, STRIDE_Y) - ivec2(arguments.left, arguments.top);
    uint channel = vector * VECTOR_WIDTH;
    vec4 start = KIND == MAXIMUM ? vec4(-INFINITY) : load_bias(channel, arguments.channels - channel);
    [[unroll]] for (int i = 0; i < PIXELS; i++) sums[i] = start;
    if (KERNEL_HEIGHT * INPUT_COLUMNS <= MAX_UNROLLED) {
        [[unroll]] for (int i = 0; i < KERNEL_HEIGHT; i++) accumulate_row(i);
    } else {
        [[dont_unroll]] for (int i = 0; i < KERNEL_HEIGHT; i++) accumulate_row(i);
    }

    if (KIND >= AVERAGE) {
        ivec2 low = KIND == AVERAGE ? ivec2(0) : -ivec2(arguments.left, arguments.top);
        int rows = taps_between(window_origin.y, KERNEL_HEIGHT, DILATION_Y, low.y, arguments.bottom_bound);
        [[unroll]] for (int i = 0; i < PIXELS; i++) {
            int start = window_origin.x + i * STRIDE_X;
            sums[i] /= rows * taps_between(start, KERNEL_WIDTH, DILATION_X, low.x, arguments.right_bound);
        }
    }
    finish_pixels(row * arguments.output_width + x, arguments.output_width - x, channel);
}
