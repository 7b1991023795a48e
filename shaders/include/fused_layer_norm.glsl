// LayerNorm or RMSNorm of the rows of `a`, without scale or bias, fused into `matmul_mma.comp`:
//
//     norm(x) · w = (x · w - mean * sum(w)) / deviation
//
// During the loop over K, the tensor cores also compute each row's sum and sum of squares (its moments), and the sum of
// each column of weights. The split-K reduction adds these up in shared memory, beside the matmul's own sums.

layout(constant_id = 14) const bool FUSED_NORM = false;

// A matmul with a fused norm is never a convolution, so the argument `kernel` is free to carry epsilon.
#define EPSILON intBitsToFloat(arguments.kernel)
// This flag is set for LayerNorm, which subtracts the mean, and clear for RMSNorm.
const uint CENTERS = 32;

// Two f16 ones.
const uint ONES = 0x3c003c00;
// Warps that stage their rows together divide the tile's fragments among themselves.
const uint TILE_FRAGMENTS = TILE_M / 8;
const uint MOMENT_FRAGMENTS = STAGED ? CEIL_DIV(TILE_FRAGMENTS, SPLIT_WARPS) : FRAGMENTS_M;

shared vec2 split_moments[FUSED_NORM ? SPLIT_K * TILE_M : 1];
shared vec4 split_weight_sums[FUSED_NORM ? SPLIT_K * TILE_QUADS : 1];

vec4 moments[MOMENT_FRAGMENTS];
vec4 weight_sums[BLOCKS_N * 2];

// The `i`th fragment of the tile whose moments this warp computes.
uint moment_fragment(uint i) {
    return STAGED ? min(WARP % SPLIT_WARPS * MOMENT_FRAGMENTS + i, TILE_FRAGMENTS - 1) : warp_row / 8 + i;
}

void begin_norm() {
    REPEAT(i, MOMENT_FRAGMENTS) moments[i] = vec4(0);
    REPEAT(j, BLOCKS_N * 2) weight_sums[j] = vec4(0);
}

// Multiplies a fragment's rows by themselves, which leaves the sums of squares on the diagonal, and by ones.
void add_moments(uint i, Vector vector) {
    moments[i] = mma(uvec4(vector.x, ONES, vector.y, ONES), vector.xy, moments[i]);
    moments[i] = mma(uvec4(vector.z, ONES, vector.w, ONES), vector.zw, moments[i]);
}

void add_weight_sums(uint step) {
    REPEAT(j, BLOCKS_N * 4) {
        weight_sums[j / 2] = mma(weights[step * BLOCKS_N * 4 + j], uvec2(ONES), weight_sums[j / 2]);
    }
}

// Writes this warp's moments and weight sums to shared memory. A barrier must follow. The warps of a split either stage
// their rows, or each have different rows.
void share_norm_sums() {
    REPEAT(i, MOMENT_FRAGMENTS) {
        bool holds_diagonal = GROUP_ID / 2 == THREAD_IN_GROUP
                   && (!STAGED || WARP % SPLIT_WARPS * MOMENT_FRAGMENTS + i < TILE_FRAGMENTS);
        vec2 row_moments = GROUP_ID % 2 == 0 ? moments[i].zx : moments[i].wy;
        if (holds_diagonal) split_moments[split * TILE_M + moment_fragment(i) * 8 + GROUP_ID] = row_moments;
    }
    if (THREAD_IN_GROUP > 0 || warp_row > 0) return;
    REPEAT(j, BLOCKS_N) {
        uint quad = (warp_column + j * BLOCK) / 4 + GROUP_ID;
        split_weight_sums[split * TILE_QUADS + quad] = vec4(weight_sums[2 * j].xz, weight_sums[2 * j + 1].xz);
    }
}

// Returns sum(w) for four columns, or zeros for RMSNorm.
vec4 column_sums(uint quad) {
    vec4 sum = vec4(0);
    REPEAT(s, SPLIT_K) sum += split_weight_sums[s * TILE_QUADS + quad];
    return has(CENTERS) ? sum : vec4(0);
}

// The slow path for a nearly constant row. One thread recomputes four of the row's sums, and its moments, with the
// row's first element subtracted from every element. That shift does not change the norm, and avoids cancellation.
vec4 shifted_sums(uint row, uint quad, out vec2 row_moments) {
    ivec2 window_origin;
    uint start = locate_row(row, window_origin);
    uint column = first_column + quad * 4;
    uint panel_start = column / BLOCK * panel_blocks * BLOCK_VECTORS + column % BLOCK;
    float first = unpack_f16(WordQuads(arguments.a).at[start].xy).x;
    vec4 sum = vec4(0);
    row_moments = vec2(0);
    [[dont_unroll]] for (uint at = 0; at < 2 * k_vectors; at++) {
        uint vector = at / 2;
        uint operand = panel_start + vector / 4 * BLOCK_VECTORS + at % 2 * WARP_SIZE + vector % 4;
        vec4 x = unpack_f16(WordPairs(arguments.a).at[2 * start + at]) - first;
        uvec4 low = WordQuads(arguments.b).at[operand];
        uvec4 high = WordQuads(arguments.b).at[operand + 2 * WARP_SIZE];
        sum += x * mat4(unpack_f16(low.xz), unpack_f16(low.yw), unpack_f16(high.xz), unpack_f16(high.yw));
        row_moments += vec2(dot(x, vec4(1)), dot(x, x));
    }
    return sum;
}

vec4 apply_norm(vec4 sum, uint row, uint quad, vec4 weight_sum) {
    // If the variance is a smaller share of the mean square than this, rounding would show in an f16 result.
    const float NEARLY_CONSTANT = 1.0 / 256;
    // The mean, and the mean of the squares.
    vec2 means = vec2(0);
    REPEAT(s, SPLIT_K) means += split_moments[s * TILE_M + row];
    means /= arguments.channels;
    float variance = has(CENTERS) ? means.y - means.x * means.x : means.y;
    if (variance < NEARLY_CONSTANT * means.y) {
        sum = shifted_sums(row, quad, means);
        means /= arguments.channels;
        variance = means.y - means.x * means.x;
    }
    return (sum - means.x * weight_sum) * inversesqrt(variance + EPSILON);
}
