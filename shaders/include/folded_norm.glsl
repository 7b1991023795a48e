// A layer or RMS norm of the rows of `a`, with no scale or bias, taken inside `matmul_mma`:
//
//     norm(x) · w = (x · w - mean * sum(w)) / deviation
//
// On the way through the depth the matrix units also find each row's sum and sum of squares, and each column's sum. The
// splits add those up in shared memory, beside their own sums.

layout(constant_id = 14) const bool NORMED = false;

// There is no window, so one of its arguments is free.
#define EPSILON intBitsToFloat(arguments.kernel)
const uint CENTERS = 32;

const uint ONES = 0x3c003c00;
// Teams that stage their rows together share out the runs.
const uint RUNS = TILE_ROWS / 8, OWN_RUNS = STAGED ? CEIL_DIV(RUNS, TEAMS) : OWN_DOWN;

shared vec2 split_moments[NORMED ? SPLITS * TILE_ROWS : 1];
shared vec4 split_weights[NORMED ? SPLITS * QUADS : 1];

vec4 moments[OWN_RUNS], weight_sums[OWN_ACROSS * 2];

uint own_run(uint i) {
    return STAGED ? min(TEAM % TEAMS * OWN_RUNS + i, RUNS - 1) : top / 8 + i;
}

void begin_norm() {
    REPEAT(i, OWN_RUNS) moments[i] = vec4(0);
    REPEAT(j, OWN_ACROSS * 2) weight_sums[j] = vec4(0);
}

// Multiplies a run by itself, which leaves the squares on the diagonal, and by ones.
void add_moments(uint i, Chunk chunk) {
    moments[i] = multiply_add(uvec4(chunk.x, ONES, chunk.y, ONES), chunk.xy, moments[i]);
    moments[i] = multiply_add(uvec4(chunk.z, ONES, chunk.w, ONES), chunk.zw, moments[i]);
}

void add_weights(uint step) {
    REPEAT(j, OWN_ACROSS * 4) {
        weight_sums[j / 2] = multiply_add(weights[step * OWN_ACROSS * 4 + j], uvec2(ONES), weight_sums[j / 2]);
    }
}

// A barrier must follow. Either the teams of a split stage their rows, or each has rows of its own.
void share_norm() {
    REPEAT(i, OWN_RUNS) {
        bool is_own = CREW / 2 == MEMBER && (!STAGED || TEAM % TEAMS * OWN_RUNS + i < RUNS);
        vec2 own = CREW % 2 == 0 ? moments[i].zx : moments[i].wy;
        if (is_own) split_moments[split * TILE_ROWS + own_run(i) * 8 + CREW] = own;
    }
    if (MEMBER > 0 || top > 0) return;
    REPEAT(j, OWN_ACROSS) {
        uint quad = (left + j * BLOCK) / 4 + CREW;
        split_weights[split * QUADS + quad] = vec4(weight_sums[2 * j].xz, weight_sums[2 * j + 1].xz);
    }
}

// What the mean of a row is multiplied by, for four columns.
vec4 weights_of_mean(uint quad) {
    vec4 sum = vec4(0);
    REPEAT(s, SPLITS) sum += split_weights[s * QUADS + quad];
    return has(CENTERS) ? sum : vec4(0);
}

// Four columns' sums of a row and the row's own moments, by one thread, with the row's first element taken from each.
// That shift changes no norm, and leaves a nearly constant row nothing to cancel.
vec4 shifted_sums(uint row, uint quad, out vec2 row_moments) {
    ivec2 corner;
    uint start = locate_row(row, corner), column = first_column + quad * 4;
    uint band_start = column / BLOCK * band_blocks * BLOCK_CHUNKS + column % BLOCK;
    float first = widen(WordQuads(arguments.a).at[start].xy).x;
    vec4 sum = vec4(0);
    row_moments = vec2(0);
    [[dont_unroll]] for (uint at = 0; at < 2 * depth_chunks; at++) {
        uint chunk = at / 2, operand = band_start + chunk / 4 * BLOCK_CHUNKS + at % 2 * LANES + chunk % 4;
        vec4 x = widen(WordPairs(arguments.a).at[2 * start + at]) - first;
        uvec4 low = WordQuads(arguments.b).at[operand], high = WordQuads(arguments.b).at[operand + 2 * LANES];
        sum += x * mat4(widen(low.xz), widen(low.yw), widen(high.xz), widen(high.yw));
        row_moments += vec2(dot(x, vec4(1)), dot(x, x));
    }
    return sum;
}

vec4 apply_norm(vec4 sum, uint row, uint quad, vec4 of_mean) {
    // Where the variance is a smaller share of the mean square, rounding in the sums would show in an f16 result.
    const float NEARLY_CONSTANT = 1.0 / 256;
    vec2 means = vec2(0);
    REPEAT(s, SPLITS) means += split_moments[s * TILE_ROWS + row];
    means /= arguments.channels;
    float variance = has(CENTERS) ? means.y - means.x * means.x : means.y;
    if (variance < NEARLY_CONSTANT * means.y) {
        sum = shifted_sums(row, quad, means);
        means /= arguments.channels;
        variance = means.y - means.x * means.x;
    }
    return (sum - means.x * of_mean) * inversesqrt(variance + EPSILON);
}
