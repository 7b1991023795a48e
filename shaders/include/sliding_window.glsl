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

// Adds the residual to the sums of output pixel number `pixel`, activates them and stores them.
void finish_pixel(uint pixel, uint channel, vec4 sums) {
    if (has(HAS_RESIDUAL)) sums += decode_floats(STORAGE, fetch_residual(pixel * arguments.residual_stride + channel));
    store_result(pixel * arguments.result_stride + channel, arguments.channels - channel, activate(sums));
}
