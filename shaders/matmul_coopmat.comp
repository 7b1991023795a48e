#version 450
// Products and convolutions on the matrix units. The next tiles are fetched while these are multiplied.

#pragma use_vulkan_memory_model
#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/functions.glsl"
#include "include/matrix.glsl"
#include "include/product.glsl"
#include "include/staging.glsl"

// The fragments that one subgroup owns.
layout(constant_id = 9) const uint OWN_DOWN = 2;
layout(constant_id = 10) const uint OWN_ACROSS = 2;
// With two stages of shared memory, a step needs one barrier and not two.
layout(constant_id = 11) const uint STAGES = 1;
// The sums leave through shared memory, this many of each subgroup's fragment rows at a time.
layout(constant_id = 12) const uint PASS_DOWN = 1;

const uint GROUPS_DOWN = TILE_ROWS / (OWN_DOWN * FRAGMENT_ROWS);
const uint GROUPS_ACROSS = TILE_COLUMNS / (OWN_ACROSS * FRAGMENT_COLUMNS);
const uint STAGE = (TILE_ROWS + TILE_COLUMNS) * PITCH;
const uint QUADS = TILE_COLUMNS / 4, SUM_PITCH = QUADS + 1;
const uint OWN_PASS_ROWS = PASS_DOWN * FRAGMENT_ROWS, PASS_ROWS = GROUPS_DOWN * OWN_PASS_ROWS;
const uint FINISH_SPACING = THREADS / QUADS, FINISHES = CEIL_DIV(PASS_ROWS, FINISH_SPACING);

shared uvec4 staged[LARGER(STAGES * STAGE, SPLITS * PASS_ROWS * SUM_PITCH)];

void stash(uint stage) {
    uint at = stage + own_row * PITCH + own_chunk;
    REPEAT(i, B_FETCHES) {
        if (fetches(i, TILE_COLUMNS)) staged[at + (TILE_ROWS + i * FETCH_SPACING) * PITCH] = b_chunk(i);
    }
    REPEAT(i, A_FETCHES) {
        if (fetches(i, TILE_ROWS)) staged[at + i * FETCH_SPACING * PITCH] = a_chunk(i);
    }
}

// The row of the tile that is row `row` of the pass that begins at fragment `pass`.
uint tile_row(uint pass, uint row) {
    return (row / OWN_PASS_ROWS * OWN_DOWN + pass) * FRAGMENT_ROWS + row % OWN_PASS_ROWS;
}

void main() {
    uint thread = gl_LocalInvocationIndex;
    locate(thread);
    fetch(0);
    vec4 bias = bias_at(thread % QUADS * 4);

    uint down = gl_SubgroupID % GROUPS_DOWN, across = gl_SubgroupID / GROUPS_DOWN % GROUPS_ACROSS;
    uint split = gl_SubgroupID / (GROUPS_DOWN * GROUPS_ACROSS);
    uint a_at = down * OWN_DOWN * FRAGMENT_ROWS * PITCH + split * (TILE_CHUNKS / SPLITS);
    uint b_at = (TILE_ROWS + across * OWN_ACROSS * FRAGMENT_COLUMNS) * PITCH + split * (TILE_CHUNKS / SPLITS);
    Sums sums[OWN_DOWN * OWN_ACROSS];
    REPEAT(i, OWN_DOWN * OWN_ACROSS) sums[i] = Sums(0.0);

    uint stage = 0;
    [[dont_unroll]] for (uint chunk = 0; chunk < depth_chunks; chunk += TILE_CHUNKS) {
        stash(stage);
        barrier();
        fetch(chunk + TILE_CHUNKS);
        REPEAT(step, TILE_DEPTH / SPLITS / FRAGMENT_DEPTH) {
            uint k = step * (FRAGMENT_DEPTH / CHUNK);
            LeftFragment a[OWN_DOWN];
            REPEAT(i, OWN_DOWN) {
                coopMatLoad(a[i], staged, stage + a_at + i * FRAGMENT_ROWS * PITCH + k, PITCH, ROW_MAJOR);
            }
            REPEAT(j, OWN_ACROSS) {
                RightFragment b;
                coopMatLoad(b, staged, stage + b_at + j * FRAGMENT_COLUMNS * PITCH + k, PITCH, COLUMN_MAJOR);
                REPEAT(i, OWN_DOWN) {
                    sums[i * OWN_ACROSS + j] = coopMatMulAdd(a[i], b, sums[i * OWN_ACROSS + j]);
                }
            }
        }
        if (STAGES == 1) barrier(); else stage = STAGE - stage;
    }

    uint quad = thread % QUADS;
    [[dont_unroll]] for (uint passes = 0; passes < OWN_DOWN / PASS_DOWN; passes++) {
        uint pass = passes * PASS_DOWN;
        uvec4 residuals[FINISHES];
        REPEAT(i, FINISHES) {
            residuals[i] = residual_at(tile_row(pass, thread / QUADS + i * FINISH_SPACING), quad * 4);
        }
        if (pass > 0 || STAGES > 1) barrier();
        // `sums` stays in registers only if all its indices are constants, and the passes are too long to unroll.
        REPEAT(i, OWN_DOWN) {
            if (i / PASS_DOWN != passes) continue;
            uint row = split * PASS_ROWS + down * OWN_PASS_ROWS + i % PASS_DOWN * FRAGMENT_ROWS;
            REPEAT(j, OWN_ACROSS) {
                uint at = row * SUM_PITCH + (across * OWN_ACROSS + j) * (FRAGMENT_COLUMNS / 4);
                coopMatStore(sums[i * OWN_ACROSS + j], staged, at, SUM_PITCH, ROW_MAJOR);
            }
        }
        barrier();
        REPEAT(i, FINISHES) {
            uint row = thread / QUADS + i * FINISH_SPACING;
            if (PASS_ROWS % FINISH_SPACING != 0 && row >= PASS_ROWS) break;
            vec4 sum = bias;
            REPEAT(s, SPLITS) {
                sum += uintBitsToFloat(staged[(s * PASS_ROWS + row) * SUM_PITCH + quad]);
            }
            finish(tile_row(pass, row), quad * 4, sum, residuals[i]);
        }
    }
    report_saturation();
}
