// What all matmul (GEMM) kernels share: their arguments, tile coordinates and epilogue. They compute
//
//     result[m, n] = sum over k of a[m, k] * b[n, k]
//
// Both operands are contiguous along K, and are read in vectors of `VECTOR_WIDTH` elements. A workgroup computes one
// TILE_M × TILE_N tile of the result. Dense convolutions use the same kernels: see `implicit_gemm.glsl`.
//
// A kernel includes `vector_f16.glsl`, `vector_f32.glsl` or `vector_codes.glsl` before this file. The last is for a
// kernel's build with INTEGERS defined.

layout(push_constant) uniform Arguments {
    uint first_workgroup;
    uint flags;
    Address result;
    Address a;
    Address b;
    Address bias;
    Address residual;
    float alpha;
    float beta;
    uint m;
    uint n;
    // K for a plain matmul. For a convolution, the channels of one filter tap.
    uint channels;
    // The strides of `a` and `b` count vectors, but those of a quantised `b` count words. A batch is one of many
    // matmuls, or one group of a convolution.
    uint a_row_stride;
    uint a_batch_stride;
    uint b_row_stride;
    uint b_batch_stride;
    uint result_row_stride;
    uint result_batch_stride;
    uint residual_row_stride;
    uint residual_batch_stride;
    // The remaining arguments are for convolutions. The convolution's strides are the upper 24 bits of `flags`.
    uint input_height;
    uint input_width;
    uint output_height;
    uint output_width;
    // Each of these holds two signed 16-bit numbers: x in the lower half, and y in the upper.
    int kernel;
    int dilation;
    int padding;
} arguments;

// Without this flag, every batch has the same bias.
const uint BIAS_BY_BATCH = 16;

ivec2 unpack_xy(int pair) {
    return ivec2(bitfieldExtract(pair, 0, 16), pair >> 16);
}

// The multiplier with which `divide` divides by `divisor`.
uint reciprocal(uint divisor) {
    return 0x7fffffffu / divisor + 1;
}

// Divides by multiplying. The result is exact while the dividend times the divisor is under 2^31.
uint divide(uint dividend, uint by_reciprocal) {
    uint high;
    uint low;
    umulExtended(2 * dividend, by_reciprocal, high, low);
    return high;
}

#include "epilogue.glsl"
#include "quantized_rows.glsl"

layout(constant_id = 3) const uint TILE_M = 64;
layout(constant_id = 4) const uint TILE_N = 64;
layout(constant_id = 5) const uint TILE_K = 32;
// Split-K within a workgroup: this many sets of threads each take a share of TILE_K, and add their sums at the end.
layout(constant_id = 6) const uint SPLIT_K = 1;
// Set if the channels do not fill their last vector. The elements after them may hold anything, and are masked.
layout(constant_id = 7) const bool RAGGED_K = false;
// Set for a convolution that is not 1×1 with stride 1.
layout(constant_id = 8) const bool IMPLICIT_GEMM = false;
// A first layer may read several pixels as the channels of one. Its window can then start inside its first tap along x
// and end inside its last. These constants count the channels of those two taps that lie outside the window. They are
// masked, because a weight of 0 would let a NaN through.
layout(constant_id = 20) const int SKIPPED_FIRST = 0;
layout(constant_id = 21) const int SKIPPED_LAST = 0;
// The portable kernel reads 16-bit weights as their file stores them, whatever `STORAGE` is.
layout(constant_id = 22) const uint B_STORAGE = F32;

// The position of this workgroup's tile.
uint batch;
uint first_row;
uint first_column;
// The vectors in the channels of one tap, and in all of K.
uint channel_vectors;
uint k_vectors;
uint channel_reciprocal;
uint width_reciprocal;

void locate_tile() {
    uint tile = arguments.first_workgroup + gl_WorkGroupID.x;
    uint tiles_n = CEIL_DIV(arguments.n, TILE_N);
    uint tiles_m = CEIL_DIV(arguments.m, TILE_M);
    first_column = tile % tiles_n * TILE_N;
    batch = 0;
    tile /= tiles_n;
    if (tile >= tiles_m) batch = tile / tiles_m;
    first_row = (tile - batch * tiles_m) * TILE_M;

    channel_vectors = CEIL_DIV(arguments.channels, VECTOR_WIDTH);
    k_vectors = channel_vectors;
    if (IMPLICIT_GEMM) {
        ivec2 kernel = unpack_xy(arguments.kernel);
        k_vectors *= kernel.x * kernel.y;
        channel_reciprocal = reciprocal(channel_vectors);
        width_reciprocal = reciprocal(kernel.x);
    }
}

#include "implicit_gemm.glsl"

// The functions below take a row and a column within the tile, and handle the four columns that start there.
vec4 bias_at(uint column) {
    column += first_column;
    if (column >= arguments.n) return vec4(0);
    return load_bias((has(BIAS_BY_BATCH) ? batch * arguments.n : 0) + column, arguments.n - column);
}

bool in_bounds(uint row, uint column) {
    return first_row + row < arguments.m && first_column + column < arguments.n;
}

uvec4 residual_at(uint row, uint column) {
    uint index = batch * arguments.residual_batch_stride + (first_row + row) * arguments.residual_row_stride
               + first_column + column;
    uvec4 residual = uvec4(0);
    if (in_bounds(row, column)) residual = fetch_residual(index);
    return residual;
}

void store_at(uint row, uint column, vec4 x) {
    uint index = batch * arguments.result_batch_stride + (first_row + row) * arguments.result_row_stride
               + first_column + column;
    if (in_bounds(row, column)) store_result(index, arguments.n - first_column - column, x);
}

// Adds the residual to sums that already include the bias, applies the activation, and stores the result.
void finish_quad(uint row, uint column, vec4 sum, uvec4 residual) {
    store_at(row, column, activate(sum + decode_floats(STORAGE, residual)));
}

#ifdef INTEGERS
#include "integer_sums.glsl"
#else
#define Sums vec4
#define Sum float
#define sums_of_bits uintBitsToFloat
#define padding_word(row) 0
// What the epilogue needs to know of four columns.
#define ColumnTerms vec4
#define column_terms bias_at
#define residual_of_sums residual_at
#define finish_sums(row, column, sums, bias, residual) finish_quad(row, column, (sums) + bias, residual)
#endif
