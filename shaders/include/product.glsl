// The tiles of `result[m, n] = sum over k of a[m, k] * b[n, k]`, which is every matrix product and dense convolution.
//
// Both operands are contiguous along k and are read in chunks of `CHUNK` elements. For a convolution, m counts the
// pixels of a channels-last result, and k the taps and then the channels, rounded up to whole chunks; the patches are
// gathered as they are read. The including kernel says first what a `Chunk` is.

layout(push_constant) uniform Arguments {
    uint first_group;
    uint flags;
    Address result, a, b, bias, residual;
    float alpha, beta;
    uint rows, columns, channels;
    // The strides of `a` and `b` count chunks. A batch is one of many products, or a group of a convolution.
    uint a_row, a_batch, b_row, b_batch;
    uint result_row, result_batch, residual_row, residual_batch;
    uint input_height, input_width, output_height, output_width;
    // Each is two signed halves, across and then down. The strides are the upper 24 bits of the flags.
    int kernel, dilation, padding;
} arguments;

// Otherwise every batch has the same bias.
const uint BIAS_BY_BATCH = 16;

ivec2 halves(int pair) {
    return ivec2(bitfieldExtract(pair, 0, 16), pair >> 16);
}

// For `divide`.
uint reciprocal(uint divisor) {
    return 0x7fffffffu / divisor + 1;
}

// Exact as long as the dividend times the divisor is under 2^31.
uint divide(uint dividend, uint by_reciprocal) {
    uint high, low;
    umulExtended(2 * dividend, by_reciprocal, high, low);
    return high;
}

#include "epilogue.glsl"

layout(constant_id = 3) const uint TILE_ROWS = 64;
layout(constant_id = 4) const uint TILE_COLUMNS = 64;
layout(constant_id = 5) const uint TILE_DEPTH = 32;
// How many sets of threads each take a share of a tile's depth, and add their sums at the end.
layout(constant_id = 6) const uint SPLITS = 1;
// The channels do not fill their last chunk, and what follows them may be anything.
layout(constant_id = 7) const bool RAGGED = false;
layout(constant_id = 8) const bool WINDOWED = false;
// Where several pixels are read as the channels of one, the window may start inside its first tap across and end inside
// its last. So many channels of those two are outside it. They are masked, since a weight of 0 would let a NaN through.
layout(constant_id = 20) const int SKIPPED_FIRST = 0;
layout(constant_id = 21) const int SKIPPED_LAST = 0;
// The portable kernel reads weights in the 16 bits that their file has, whatever `STORAGE` is.
layout(constant_id = 22) const uint B_STORAGE = F32;

uint batch, first_row, first_column;
uint channel_chunks, depth_chunks, channel_reciprocal, width_reciprocal;

void locate_tile() {
    uint tile = arguments.first_group + gl_WorkGroupID.x;
    uint across = CEIL_DIV(arguments.columns, TILE_COLUMNS), down = CEIL_DIV(arguments.rows, TILE_ROWS);
    first_column = tile % across * TILE_COLUMNS;
    batch = 0, tile /= across;
    if (tile >= down) batch = tile / down;
    first_row = (tile - batch * down) * TILE_ROWS;

    channel_chunks = CEIL_DIV(arguments.channels, CHUNK);
    depth_chunks = channel_chunks;
    if (WINDOWED) {
        ivec2 kernel = halves(arguments.kernel);
        depth_chunks *= kernel.x * kernel.y;
        channel_reciprocal = reciprocal(channel_chunks), width_reciprocal = reciprocal(kernel.x);
    }
}

// Where a row of the tile starts in `a`, and the corner of its window. Rows past the edge repeat the last one; their
// sums are never stored.
uint locate_row(uint row, out ivec2 corner) {
    row = min(first_row + row, arguments.rows - 1);
    corner = ivec2(0);
    if (WINDOWED) {
        uint line = row / arguments.output_width, image = line / arguments.output_height;
        ivec2 pixel = ivec2(row - line * arguments.output_width, line - image * arguments.output_height);
        corner = pixel * ivec2(arguments.flags >> 8 & 0xfff, arguments.flags >> 20) - halves(arguments.padding);
        row = (image * arguments.input_height + corner.y) * arguments.input_width + corner.x;
    }
    return batch * arguments.a_batch + row * arguments.a_row;
}

// One chunk of the depth, as every row of `a` finds it.
struct Tap {
    uint offset;
    ivec2 shift;
    // From the first that counts to just past the last, measured from the start of this chunk.
    ivec2 live_channels;
};

Tap locate_tap(uint chunk) {
    ivec2 shift = ivec2(0), live = ivec2(0, arguments.channels);
    if (WINDOWED) {
        uint tap = divide(chunk, channel_reciprocal), line = divide(tap, width_reciprocal);
        chunk -= tap * channel_chunks;
        int width = halves(arguments.kernel).x, across = int(tap - line * width);
        shift = ivec2(across, line) * halves(arguments.dilation);
        live += ivec2(across == 0 ? SKIPPED_FIRST : 0, across == width - 1 ? -SKIPPED_LAST : 0);
    }
    uint offset = (shift.y * arguments.input_width + shift.x) * arguments.a_row + chunk;
    return Tap(offset, shift, live - int(chunk * CHUNK));
}

// Zeros in the padding, and where it is not `wanted`.
uvec4 fetch_row(uint start, ivec2 corner, Tap tap, bool wanted) {
    uvec2 size = uvec2(arguments.input_width, arguments.input_height);
    if (WINDOWED) wanted = wanted && all(lessThan(uvec2(corner + tap.shift), size));
    uvec4 fetched = uvec4(0);
    if (wanted) fetched = fetch_chunk(STORAGE, arguments.a, start + tap.offset);
    return fetched;
}

// A fetched chunk as it is multiplied.
Chunk unpack(uint storage, uvec4 fetched, ivec2 live_channels) {
    Chunk chunk = decode_chunk(storage, fetched);
    if (SKIPPED_FIRST > 0) chunk = drop_first(chunk, live_channels.x);
    return RAGGED || SKIPPED_LAST > 0 ? keep_first(chunk, live_channels.y) : chunk;
}

// The rest take a row and a column of the tile, and deal with four columns from there.
vec4 bias_at(uint column) {
    column += first_column;
    if (column >= arguments.columns) return vec4(0);
    return load_bias((has(BIAS_BY_BATCH) ? batch * arguments.columns : 0) + column, arguments.columns - column);
}

bool is_result(uint row, uint column) {
    return first_row + row < arguments.rows && first_column + column < arguments.columns;
}

uvec4 residual_at(uint row, uint column) {
    uint index = batch * arguments.residual_batch + (first_row + row) * arguments.residual_row + first_column + column;
    uvec4 residual = uvec4(0);
    if (is_result(row, column)) residual = fetch_residual(index);
    return residual;
}

void store_at(uint row, uint column, vec4 x) {
    uint index = batch * arguments.result_batch + (first_row + row) * arguments.result_row + first_column + column;
    if (is_result(row, column)) store_result(index, arguments.columns - first_column - column, x);
}

void finish(uint row, uint column, vec4 sum, uvec4 residual) {
    store_at(row, column, activate(sum + decode_floats(STORAGE, residual)));
}
