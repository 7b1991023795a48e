#version 450
// Matmul (GEMM) and implicit-GEMM convolution on any vendor's tensor cores, through VK_KHR_cooperative_matrix. Tiles
// pass through shared memory, and the next ones are prefetched while the current ones are multiplied.

#pragma use_vulkan_memory_model
#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/functions.glsl"
#include "include/tensor_cores_coopmat.glsl"
#include "include/matmul.glsl"
#include "include/matmul_staging.glsl"

// A subgroup's part of the tile, in fragments.
layout(constant_id = 9) const uint FRAGMENTS_M = 2;
layout(constant_id = 10) const uint FRAGMENTS_N = 2;
// With two stages of shared memory (double buffering), an iteration needs one barrier instead of two.
layout(constant_id = 11) const uint STAGES = 1;
// The epilogue moves the sums through shared memory in passes, each over this many of every subgroup's fragments along
// M.
layout(constant_id = 12) const uint PASS_FRAGMENTS = 1;

const uint SUBGROUPS_M = TILE_M / (FRAGMENTS_M * FRAGMENT_M);
const uint SUBGROUPS_N = TILE_N / (FRAGMENTS_N * FRAGMENT_N);
const uint STAGE_SIZE = (TILE_M + TILE_N) * PITCH;
const uint TILE_QUADS = TILE_N / 4;
const uint SUM_PITCH = TILE_QUADS + 1;
const uint SUBGROUP_PASS_ROWS = PASS_FRAGMENTS * FRAGMENT_M;
const uint PASS_ROWS = SUBGROUPS_M * SUBGROUP_PASS_ROWS;
const uint EPILOGUE_ROW_SPACING = THREADS / TILE_QUADS;
const uint EPILOGUE_ROWS = CEIL_DIV(PASS_ROWS, EPILOGUE_ROW_SPACING);

const uint STAGED_VECTORS = MAX_OF(STAGES * STAGE_SIZE, SPLIT_K * PASS_ROWS * SUM_PITCH);

#ifdef INTEGERS
// A fragment of codes may be only half a vector deep, so shared memory has two slots for each vector.
const uint SLOTS = 2;
shared uvec2 staged[SLOTS * STAGED_VECTORS];

void stage_vector(uint at, uvec4 vector) {
    staged[2 * at] = vector.xy;
    staged[2 * at + 1] = vector.zw;
}

#define staged_vector(at) uvec4(staged[2 * (at)], staged[2 * (at) + 1])
#else
const uint SLOTS = 1;
shared uvec4 staged[STAGED_VECTORS];
#define stage_vector(at, vector) staged[at] = vector
#define staged_vector(at) staged[at]
#endif

void store_to_shared(uint stage) {
    uint at = stage + fetch_row * PITCH + fetch_k;
    REPEAT(i, B_FETCHES) {
        if (fetches(i, TILE_N)) stage_vector(at + (TILE_M + i * FETCH_SPACING) * PITCH, b_vector(i));
    }
    REPEAT(i, A_FETCHES) {
        if (fetches(i, TILE_M)) stage_vector(at + i * FETCH_SPACING * PITCH, a_vector(i));
    }
}

// Converts a row of the pass that begins at `first_fragment` to a row of the tile.
uint tile_row(uint first_fragment, uint row) {
    return (row / SUBGROUP_PASS_ROWS * FRAGMENTS_M + first_fragment) * FRAGMENT_M + row % SUBGROUP_PASS_ROWS;
}

void main() {
    uint thread = gl_LocalInvocationIndex;
    locate_fetches(thread);
    fetch_tiles(0);
    start_row_sums();
    ColumnTerms terms = column_terms(thread % TILE_QUADS * 4);

    uint subgroup_m = gl_SubgroupID % SUBGROUPS_M;
    uint subgroup_n = gl_SubgroupID / SUBGROUPS_M % SUBGROUPS_N;
    uint split = gl_SubgroupID / (SUBGROUPS_M * SUBGROUPS_N);
    uint a_offset = subgroup_m * FRAGMENTS_M * FRAGMENT_M * PITCH + split * (TILE_K_VECTORS / SPLIT_K);
    uint b_offset = (TILE_M + subgroup_n * FRAGMENTS_N * FRAGMENT_N) * PITCH + split * (TILE_K_VECTORS / SPLIT_K);
    Accumulator accumulators[FRAGMENTS_M * FRAGMENTS_N];
    REPEAT(i, FRAGMENTS_M * FRAGMENTS_N) accumulators[i] = Accumulator(Sum(0));

    uint stage = 0;
    [[dont_unroll]] for (uint vector = 0; vector < k_vectors; vector += TILE_K_VECTORS) {
        store_to_shared(stage);
        add_to_row_sums();
        barrier();
        fetch_tiles(vector + TILE_K_VECTORS);
        REPEAT(step, TILE_K / SPLIT_K / FRAGMENT_K) {
            uint k = step * (SLOTS * FRAGMENT_K / VECTOR_WIDTH);
            FragmentA a[FRAGMENTS_M];
            REPEAT(i, FRAGMENTS_M) {
                uint at = SLOTS * (stage + a_offset + i * FRAGMENT_M * PITCH) + k;
                coopMatLoad(a[i], staged, at, SLOTS * PITCH, ROW_MAJOR);
            }
            REPEAT(j, FRAGMENTS_N) {
                FragmentB b;
                uint at = SLOTS * (stage + b_offset + j * FRAGMENT_N * PITCH) + k;
                coopMatLoad(b, staged, at, SLOTS * PITCH, COLUMN_MAJOR);
                REPEAT(i, FRAGMENTS_M) {
                    accumulators[i * FRAGMENTS_N + j] = coopMatMulAdd(a[i], b, accumulators[i * FRAGMENTS_N + j]);
                }
            }
        }
        if (STAGES == 1) {
            barrier();
        } else {
            stage = STAGE_SIZE - stage;
        }
    }

    publish_row_sums();

    // The epilogue, which includes the split-K reduction.
    uint quad = thread % TILE_QUADS;
    [[dont_unroll]] for (uint pass = 0; pass < FRAGMENTS_M / PASS_FRAGMENTS; pass++) {
        uint first_fragment = pass * PASS_FRAGMENTS;
        uvec4 residuals[EPILOGUE_ROWS];
        REPEAT(i, EPILOGUE_ROWS) {
            residuals[i] =
                residual_of_sums(tile_row(first_fragment, thread / TILE_QUADS + i * EPILOGUE_ROW_SPACING), quad * 4);
        }
        if (first_fragment > 0 || STAGES > 1) barrier();
        // `accumulators` stays in registers only if every index is a constant, and the passes are too long to unroll.
        REPEAT(i, FRAGMENTS_M) {
            if (i / PASS_FRAGMENTS != pass) continue;
            uint row = split * PASS_ROWS + subgroup_m * SUBGROUP_PASS_ROWS + i % PASS_FRAGMENTS * FRAGMENT_M;
            REPEAT(j, FRAGMENTS_N) {
                uint at = row * SUM_PITCH + (subgroup_n * FRAGMENTS_N + j) * (FRAGMENT_N / 4);
                coopMatStore(accumulators[i * FRAGMENTS_N + j], staged, SLOTS * at, SLOTS * SUM_PITCH, ROW_MAJOR);
            }
        }
        barrier();
        REPEAT(i, EPILOGUE_ROWS) {
            uint row = thread / TILE_QUADS + i * EPILOGUE_ROW_SPACING;
            if (PASS_ROWS % EPILOGUE_ROW_SPACING != 0 && row >= PASS_ROWS) break;
            Sums sums = sums_of_bits(staged_vector(row * SUM_PITCH + quad));
            REPEAT(s, SPLIT_K - 1) sums += sums_of_bits(staged_vector(((s + 1) * PASS_ROWS + row) * SUM_PITCH + quad));
            finish_sums(tile_row(first_fragment, row), quad * 4, sums, terms, residuals[i]);
        }
    }
    report_saturation();
}
