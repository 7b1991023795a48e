// Addresses and loads the rows of a matmul's `a`. For a convolution this is implicit GEMM: the im2col matrix is never
// built, and its elements are gathered from the channels-last image as they are loaded.
//
// M then counts the output pixels. K counts the filter's taps and, within each tap, the input channels padded to whole
// vectors. A plain matmul is the case of one tap.

// Returns where a row of the tile starts in `a`, and the top left pixel of its window. Rows past M repeat the last row,
// and their sums are never stored.
uint locate_row(uint row, out ivec2 window_origin) {
    row = min(first_row + row, arguments.m - 1);
    window_origin = ivec2(0);
    if (IMPLICIT_GEMM) {
        uint image_row = row / arguments.output_width;
        uint image = image_row / arguments.output_height;
        ivec2 pixel = ivec2(row - image_row * arguments.output_width, image_row - image * arguments.output_height);
        window_origin = pixel * ivec2(arguments.flags >> 8 & 0xfff, arguments.flags >> 20)
                      - unpack_xy(arguments.padding);
        row = (image * arguments.input_height + window_origin.y) * arguments.input_width + window_origin.x;
    }
    return batch * arguments.a_batch_stride + row * arguments.a_row_stride;
}

// The position of one vector along K, relative to the start of any row of `a`.
struct Tap {
    uint offset;
    // The tap's pixel, relative to the window's origin.
    ivec2 shift;
    // The range of valid channels, measured from the start of this vector.
    ivec2 live_channels;
};

Tap locate_tap(uint vector) {
    ivec2 shift = ivec2(0);
    ivec2 live = ivec2(0, arguments.channels);
    if (IMPLICIT_GEMM) {
        uint tap = divide(vector, channel_reciprocal);
        uint tap_y = divide(tap, width_reciprocal);
        vector -= tap * channel_vectors;
        int width = unpack_xy(arguments.kernel).x;
        int tap_x = int(tap - tap_y * width);
        shift = ivec2(tap_x, tap_y) * unpack_xy(arguments.dilation);
        live += ivec2(tap_x == 0 ? SKIPPED_FIRST : 0, tap_x == width - 1 ? -SKIPPED_LAST : 0);
    }
    uint offset = (shift.y * arguments.input_width + shift.x) * arguments.a_row_stride + vector;
    return Tap(offset, shift, live - int(vector * VECTOR_WIDTH));
}

// Loads one vector of `a`. Repeats the word `padding` outside the image, and gives zeros where the vector is not `wanted`.
uvec4 fetch_a(uint start, ivec2 window_origin, Tap tap, bool wanted, uint padding) {
    uvec4 fetched = uvec4(wanted ? padding : ZEROS_OF_A);
    uvec2 size = uvec2(arguments.input_width, arguments.input_height);
    if (IMPLICIT_GEMM) wanted = wanted && all(lessThan(uvec2(window_origin + tap.shift), size));
    if (wanted) fetched = fetch_vector(STORAGE, arguments.a, start + tap.offset);
    return fetched;
}

// Sets the channels outside `live_channels` to zero.
Vector mask_channels(Vector vector, ivec2 live_channels) {
    if (SKIPPED_FIRST > 0) vector = drop_first(vector, live_channels.x);
    return RAGGED_K || SKIPPED_LAST > 0 ? keep_first(vector, live_channels.y) : vector;
}

Vector decode_and_mask(uint storage, uvec4 fetched, ivec2 live_channels) {
    return mask_channels(decode_vector(storage, fetched), live_channels);
}
