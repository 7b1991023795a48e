#version 450
// Depthwise convolution and pooling on channels-last images. A thread takes four channels of a few adjacent pixels, and
// reads each input that they share once.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/functions.glsl"
#include "include/vector_f32.glsl"

layout(push_constant) uniform Arguments {
    uint first_workgroup;
    uint flags;
    Address result;
    Address image;
    Address weights;
    Address bias;
    Address residual;
    float alpha;
    float beta;
    uint images;
    uint channels;
    // The strides of `image` and `weights` count vectors, and the other two count elements.
    uint pixel_stride;
    uint row_stride;
    uint image_stride;
    uint tap_stride;
    uint result_stride;
    uint residual_stride;
    uint input_height;
    uint input_width;
    uint output_height;
    uint output_width;
    int top;
    int left;
    // An average divides by the part of its window that lies inside these bounds.
    int bottom_bound;
    int right_bound;
} arguments;

#include "include/epilogue.glsl"

const uint DEPTHWISE = 0;
const uint MAXIMUM = 1;
const uint AVERAGE = 2;
const uint AVERAGE_WITH_PADDING = 3;
layout(constant_id = 3) const uint KIND = DEPTHWISE;
layout(constant_id = 4) const int PIXELS = 1;
// The number of input columns that this thread's windows cover. Windows share inputs only without dilation.
layout(constant_id = 5) const int INPUT_COLUMNS = 1;
layout(constant_id = 6) const int KERNEL_HEIGHT = 1;
layout(constant_id = 7) const int KERNEL_WIDTH = 1;
layout(constant_id = 8) const int STRIDE_Y = 1;
layout(constant_id = 9) const int STRIDE_X = 1;
layout(constant_id = 10) const int DILATION_Y = 1;
layout(constant_id = 11) const int DILATION_X = 1;

// Larger windows stay loops.
const bool UNROLLED = KERNEL_HEIGHT * INPUT_COLUMNS <= 64;

uint vector;
uint image_start;
ivec2 window_origin;
vec4 sums[PIXELS];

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
    uint count = arguments.channels - channel;
    vec4 start = KIND == MAXIMUM ? vec4(-INFINITY) : load_bias(channel, count);
    [[unroll]] for (int i = 0; i < PIXELS; i++) sums[i] = start;
    if (UNROLLED) {
        [[unroll]] for (int i = 0; i < KERNEL_HEIGHT * INPUT_COLUMNS; i++) {
            accumulate(i / INPUT_COLUMNS, i % INPUT_COLUMNS);
        }
    } else {
        [[dont_unroll]] for (int i = 0; i < KERNEL_HEIGHT * INPUT_COLUMNS; i++) {
            accumulate(i / INPUT_COLUMNS, i % INPUT_COLUMNS);
        }
    }

    [[unroll]] for (int i = 0; i < PIXELS; i++) {
        if (x + i >= arguments.output_width) break;
        if (KIND >= AVERAGE) {
            ivec2 low = KIND == AVERAGE ? ivec2(0) : -ivec2(arguments.left, arguments.top);
            sums[i] /= taps_between(window_origin.y, KERNEL_HEIGHT, DILATION_Y, low.y, arguments.bottom_bound)
                     * taps_between(window_origin.x + i * STRIDE_X, KERNEL_WIDTH, DILATION_X, low.x,
                                    arguments.right_bound);
        }
        uint pixel = row * arguments.output_width + x + i;
        uvec4 residual = fetch_residual(pixel * arguments.residual_stride + channel);
        store_result(pixel * arguments.result_stride + channel, count,
                     activate(sums[i] + decode_floats(STORAGE, residual)));
    }
    report_saturation();
}
