// The arguments, the window and the epilogue that the kernels for depthwise convolutions and pools share. Images are
// channels-last, and a thread takes four channels.

#include "functions.glsl"
#include "vector_f32.glsl"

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
    // The output rows of a tile, and the groups of `PIXELS` pixels in each of them.
    uint tile_rows;
    uint tile_groups;
} arguments;

#include "epilogue.glsl"

// The adjacent output pixels that a thread computes.
layout(constant_id = 4) const int PIXELS = 1;
// The number of input columns that this thread's windows cover. Windows share inputs only without dilation.
layout(constant_id = 5) const int INPUT_COLUMNS = 1;
layout(constant_id = 6) const int KERNEL_HEIGHT = 1;
layout(constant_id = 7) const int KERNEL_WIDTH = 1;
layout(constant_id = 8) const int STRIDE_Y = 1;
layout(constant_id = 9) const int STRIDE_X = 1;

vec4 sums[PIXELS];

// Adds the residual to the `sums`, activates them and stores them. `pixel` is the number of the first output pixel, and
// `count` the number of pixels from there to the end of its row.
void finish_pixels(uint pixel, uint count, uint channel) {
    // These branches cover all pixels at once, so that a layer without a residual or a clip does not pay for one.
    [[dont_flatten]] if (has(HAS_RESIDUAL)) {
        [[unroll]] for (uint i = 0; i < PIXELS; i++) {
            uint index = (pixel + min(i, count - 1)) * arguments.residual_stride + channel;
            sums[i] += decode_floats(STORAGE, fetch_residual(index));
        }
    }
    [[dont_flatten]] if (has(CLIPS)) {
        [[unroll]] for (uint i = 0; i < PIXELS; i++) sums[i] = clip(sums[i], arguments.alpha, arguments.beta);
    }
    [[unroll]] for (uint i = 0; i < PIXELS; i++) sums[i] = apply_activation(sums[i]);
    [[unroll]] for (uint i = 0; i < PIXELS; i++) {
        uint index = (pixel + i) * arguments.result_stride + channel;
        if (i < count) store_result(index, arguments.channels - channel, sums[i]);
    }
    report_saturation();
}
