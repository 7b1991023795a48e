#version 450
// Matmul (GEMM) and implicit-GEMM convolution on NVIDIA's tensor cores, where `b` is a constant weight. The weights are
// packed in blocks of 32 (N) × 32 (K), in fragment order: see `plan/mma_layout.rs`. A panel is all the blocks along K
// of the same 32 columns.
//
// The roles of the MMA's operands are swapped. A warp loads a block of weights straight into four A fragments, and
// eight rows of `a` into two B fragments. Each lane ends up with four adjacent columns of two rows.

#pragma use_vulkan_memory_model
#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/functions.glsl"
#include "include/tensor_cores_mma.glsl"
#include "include/matmul.glsl"

// A warp's part of the tile: fragments of eight rows along M, and blocks of 32 columns along N.
layout(constant_id = 9) const uint FRAGMENTS_M = 4;
layout(constant_id = 10) const uint BLOCKS_N = 1;
// If set, the warps of a split fetch their rows of `a` together, and pass them through shared memory.
layout(constant_id = 11) const bool STAGED = false;
// The split-K reduction works in passes, each over this many of every warp's fragments.
layout(constant_id = 12) const uint PASS_FRAGMENTS = 1;

const uint BLOCK = 32;
const uint BLOCK_VECTORS = BLOCK * BLOCK / VECTOR_WIDTH;
// A panel is padded to a multiple of this many blocks.
const uint PANEL_ALIGNMENT = 2;
const uint WARPS_M = TILE_M / (8 * FRAGMENTS_M);
const uint WARPS_N = TILE_N / (BLOCK * BLOCKS_N);
// The warps that work on the same share of K.
const uint SPLIT_WARPS = WARPS_M * WARPS_N;
// A step is one block along K. Each iteration of the main loop covers TILE_K, and prefetches for the next iteration.
const uint TILE_STEPS = TILE_K / BLOCK;
const uint WARP_STEPS = TILE_STEPS / SPLIT_K;

// A thread fetches one vector from each of several rows: once per step, or once per iteration if rows are staged.
const uint FETCH_STEPS = STAGED ? 1 : WARP_STEPS;
const uint ROW_THREADS = 4 * WARP_STEPS / FETCH_STEPS;
const uint FETCH_SPACING = STAGED ? SPLIT_WARPS * WARP_SIZE / ROW_THREADS : 8;
const uint FETCHES = STAGED ? CEIL_DIV(TILE_M, FETCH_SPACING) : FRAGMENTS_M;
// The vectors of shared memory that one step's rows take. The gap of 4 puts the stores of two steps in different banks.
const uint STEP_SIZE = 4 * TILE_M + 4;
const uint STAGE_SIZE = STAGED ? WARP_STEPS * STEP_SIZE : 0;

const uint TILE_QUADS = TILE_N / 4;
const uint SUM_PITCH = TILE_QUADS + 1;
const uint WARP_PASS_ROWS = 8 * PASS_FRAGMENTS;
const uint PASS_ROWS = WARPS_M * WARP_PASS_ROWS;
const uint EPILOGUE_ROW_SPACING = THREADS / TILE_QUADS;
const uint EPILOGUE_ROWS = CEIL_DIV(PASS_ROWS, EPILOGUE_ROW_SPACING);

// Each split is double-buffered, so an iteration needs one barrier. The split-K reduction reuses this memory.
shared uvec4 staged[MAX_OF(SPLIT_K * 2 * STAGE_SIZE, SPLIT_K > 1 ? SPLIT_K * PASS_ROWS * SUM_PITCH : 1)];

uint thread;
uint split;
// The first row and column of this warp's part of the tile.
uint warp_row;
uint warp_column;
// The first row that this thread fetches, and its vector along K.
uint fetch_row;
uint fetch_k;
uint panel_blocks;
uint row_starts[FETCHES];
uint block_starts[BLOCKS_N];
ivec2 window_origins[FETCHES];
ivec2 live_channels[FETCH_STEPS];
uvec4 a_fetched[FETCH_STEPS * FETCHES];
uvec4 weights[WARP_STEPS * BLOCKS_N * 4];
vec4 accumulators[FRAGMENTS_M * BLOCKS_N * 2];

// Returns whether this thread's `i`th row lies inside the tile.
bool fetches(uint i) {
    return !STAGED || TILE_M % FETCH_SPACING == 0 || fetch_row + i * FETCH_SPACING < TILE_M;
}

#include "include/fused_layer_norm.glsl"

// These two start loading step `step` of this warp, in the iteration that begins at step `first` of K.
void fetch_rows(uint first, uint step) {
    uint vector = (first + split * WARP_STEPS + step) * 4 + fetch_k;
    Tap tap = locate_tap(vector);
    live_channels[step] = tap.live_channels;
    REPEAT(i, FETCHES) {
        a_fetched[step * FETCHES + i] =
            fetch_a(row_starts[i], window_origins[i], tap, vector < k_vectors && fetches(i), 0);
    }
}

void fetch_weights(uint first, uint step) {
    uint at = first + split * WARP_STEPS + step;
    if (at >= panel_blocks) {
        // A long iteration can run past the end of the panel, where `a` is zero. Weights from the iteration before are
        // cleared, because 0 times an infinite weight would be NaN.
        if (TILE_STEPS > PANEL_ALIGNMENT) REPEAT(i, BLOCKS_N * 4) weights[step * BLOCKS_N * 4 + i] = uvec4(0);
        return;
    }
    REPEAT(j, BLOCKS_N) {
        // With a base address per block, the four loads differ only by constant offsets.
        WordQuads block = WordQuads(advance(arguments.b, 16 * (block_starts[j] + at * BLOCK_VECTORS)));
        [[unroll]] for (uint i = 0; i < 4; i++) weights[(step * BLOCKS_N + j) * 4 + i] = block.at[i * WARP_SIZE];
    }
}

// Multiplies fragment `i` of this warp's rows by all its blocks of weights.
void multiply(uint step, uint i, Vector vector) {
    uint weight = step * BLOCKS_N * 4;
    uint sum = i * BLOCKS_N * 2;
    REPEAT(j, BLOCKS_N * 2) accumulators[sum + j] = mma(weights[weight + 2 * j], vector.xy, accumulators[sum + j]);
    REPEAT(j, BLOCKS_N * 2) accumulators[sum + j] = mma(weights[weight + 2 * j + 1], vector.zw, accumulators[sum + j]);
}

// A lane holds two rows of each fragment. Returns the position of its `i`th row within the warp's part of the tile.
uint sum_row(uint i) {
    return i / 2 * 8 + 2 * THREAD_IN_GROUP + i % 2;
}

// Returns the four sums of this lane's `i`th row in block `j`.
vec4 sums_of(uint i, uint j) {
    vec4 low = accumulators[(i / 2 * BLOCKS_N + j) * 2];
    vec4 high = accumulators[(i / 2 * BLOCKS_N + j) * 2 + 1];
    return i % 2 == 0 ? vec4(low.xz, high.xz) : vec4(low.yw, high.yw);
}

// The epilogue without split-K: each lane stores its own sums.
void finish_from_registers() {
    REPEAT(j, BLOCKS_N) {
        uint column = warp_column + j * BLOCK + GROUP_ID * 4;
        vec4 bias = bias_at(column);
        vec4 results[2 * FRAGMENTS_M];
        REPEAT(i, 2 * FRAGMENTS_M) results[i] = sums_of(i, j) + bias;
        // These branches cover all rows at once, so that a layer without a residual or a clip does not pay for one.
        if (has(HAS_RESIDUAL)) {
            uvec4 residuals[2 * FRAGMENTS_M];
            REPEAT(i, 2 * FRAGMENTS_M) residuals[i] = residual_at(warp_row + sum_row(i), column);
            REPEAT(i, 2 * FRAGMENTS_M) results[i] += decode_floats(STORAGE, residuals[i]);
        }
        if (has(CLIPS)) {
            REPEAT(i, 2 * FRAGMENTS_M) results[i] = at_least(results[i], arguments.alpha);
            if (arguments.beta < INFINITY) REPEAT(i, 2 * FRAGMENTS_M) results[i] = at_most(results[i], arguments.beta);
        }
        REPEAT(i, 2 * FRAGMENTS_M) store_at(warp_row + sum_row(i), column, apply_activation(results[i]));
    }
}

#include "include/split_k.glsl"

void main() {
    thread = WARP * WARP_SIZE + LANE;
    split = WARP / SPLIT_WARPS;
    warp_row = WARP % WARPS_M * FRAGMENTS_M * 8;
    warp_column = WARP / WARPS_M % WARPS_N * BLOCKS_N * BLOCK;
    locate_tile();
    panel_blocks = CEIL_DIV(k_vectors, 4 * PANEL_ALIGNMENT) * PANEL_ALIGNMENT;
    uint panels = CEIL_DIV(arguments.n, BLOCK);
    REPEAT(j, BLOCKS_N) {
        uint panel = batch * panels + min((first_column + warp_column) / BLOCK + j, panels - 1);
        block_starts[j] = panel * panel_blocks * BLOCK_VECTORS + LANE;
    }
    REPEAT(step, WARP_STEPS) fetch_weights(0, step);

    fetch_row = STAGED ? thread % (SPLIT_WARPS * WARP_SIZE) / ROW_THREADS : warp_row + GROUP_ID;
    fetch_k = LANE % ROW_THREADS;
    REPEAT(i, FETCHES) row_starts[i] = locate_row(fetch_row + i * FETCH_SPACING, window_origins[i]);
    REPEAT(step, FETCH_STEPS) fetch_rows(0, step);

    // Split-K is chosen for short kernels, which cannot afford to wait for these loads at their end.
    vec4 bias;
    uvec4 residuals[EPILOGUE_ROWS];
    if (SPLIT_K > 1) {
        bias = bias_at(thread % TILE_QUADS * 4);
        REPEAT(i, EPILOGUE_ROWS) residuals[i] = residual_at(epilogue_row(0, i), thread % TILE_QUADS * 4);
    }

    REPEAT(i, FRAGMENTS_M * BLOCKS_N * 2) accumulators[i] = vec4(0);
    if (FUSED_NORM) begin_norm();
    uint next_step = 0;
    uint stage = split * 2 * STAGE_SIZE;
    [[dont_unroll]] do {
        next_step += TILE_STEPS;
        if (STAGED) {
            // Switch between this split's two buffers, whose indices are 2 * split and 2 * split + 1.
            stage = (split * 4 + 1) * STAGE_SIZE - stage;
            uint at = stage + fetch_k / 4 * STEP_SIZE + fetch_row * 4 + fetch_k % 4;
            REPEAT(i, FETCHES) {
                if (fetches(i)) {
                    staged[at + i * FETCH_SPACING * 4] = decode_and_mask(F16, a_fetched[i], live_channels[0]);
                }
            }
            fetch_rows(next_step, 0);
            barrier();
        }
        REPEAT(step, WARP_STEPS) {
            if (FUSED_NORM) add_weight_sums(step);
            REPEAT(i, FRAGMENTS_M) {
                if (FUSED_NORM && !STAGED) add_moments(i, a_fetched[step * FETCHES + i]);
                if (STAGED) {
                    multiply(step, i, staged[stage + step * STEP_SIZE + (warp_row + i * 8) * 4 + LANE]);
                } else {
                    multiply(step, i, decode_and_mask(F16, a_fetched[step * FETCHES + i], live_channels[step]));
                }
            }
            fetch_weights(next_step, step);
            if (!STAGED) fetch_rows(next_step, step);
        }
        // Computing the moments here, after the prefetches have started, delays none of them.
        if (FUSED_NORM && STAGED) REPEAT(step, WARP_STEPS) {
            REPEAT(i, MOMENT_FRAGMENTS) {
                add_moments(i, staged[stage + step * STEP_SIZE + moment_fragment(i) * 8 * 4 + LANE]);
            }
        }
    } while (4 * next_step < k_vectors);

    if (SPLIT_K > 1) {
        reduce_split_k(bias, residuals);
    } else {
        finish_from_registers();
    }
    report_saturation();
}
