#version 450
// Products and convolutions on any device: tiles in shared memory, and a block of sums in each thread's registers.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/functions.glsl"
#include "include/portable.glsl"
#include "include/product.glsl"
#include "include/staging.glsl"

// The rows, and the runs of four columns, that one thread owns.
layout(constant_id = 9) const uint OWN_DOWN = 4;
layout(constant_id = 10) const uint OWN_ACROSS = 1;

const uint QUADS = TILE_COLUMNS / 4;
const uint THREADS_DOWN = TILE_ROWS / OWN_DOWN, THREADS_ACROSS = QUADS / OWN_ACROSS;

shared vec4 staged[LARGER((TILE_ROWS + TILE_COLUMNS) * PITCH, (SPLITS - 1) * TILE_ROWS * QUADS)];

void stash() {
    REPEAT(i, B_FETCHES) {
        uint row = TILE_ROWS + interleave(own_row + i * FETCH_SPACING, TILE_COLUMNS);
        if (fetches(i, TILE_COLUMNS)) staged[row * PITCH + own_chunk] = b_chunk(i);
    }
    REPEAT(i, A_FETCHES) {
        if (fetches(i, TILE_ROWS)) staged[(own_row + i * FETCH_SPACING) * PITCH + own_chunk] = a_chunk(i);
    }
}

void main() {
    uint thread = gl_LocalInvocationIndex;
    locate(thread);
    fetch(0);

    uint across = thread % THREADS_ACROSS, down = thread / THREADS_ACROSS % THREADS_DOWN;
    uint split = thread / (THREADS_ACROSS * THREADS_DOWN);
    vec4 sums[OWN_DOWN * OWN_ACROSS];
    [[unroll]] for (uint i = 0; i < OWN_DOWN * OWN_ACROSS; i++) sums[i] = vec4(0);

    [[dont_unroll]] for (uint chunk = 0; chunk < depth_chunks; chunk += TILE_CHUNKS) {
        stash();
        barrier();
        fetch(chunk + TILE_CHUNKS);
        REPEAT(step, TILE_CHUNKS / SPLITS) {
            uint k = split * (TILE_CHUNKS / SPLITS) + step;
            vec4 a[OWN_DOWN];
            [[unroll]] for (uint i = 0; i < OWN_DOWN; i++) a[i] = staged[(down + i * THREADS_DOWN) * PITCH + k];
            [[unroll]] for (uint j = 0; j < OWN_ACROSS; j++) {
                [[unroll]] for (uint lane = 0; lane < 4; lane++) {
                    vec4 b = staged[(TILE_ROWS + lane * QUADS + across + j * THREADS_ACROSS) * PITCH + k];
                    [[unroll]] for (uint i = 0; i < OWN_DOWN; i++) {
                        sums[i * OWN_ACROSS + j][lane] = add_dot(sums[i * OWN_ACROSS + j][lane], a[i], b);
                    }
                }
            }
        }
        barrier();
    }

    if (SPLITS > 1) {
        const uint SPLIT_THREADS = THREADS / SPLITS;
        [[unroll]] for (uint i = 0; i < OWN_DOWN * OWN_ACROSS; i++) {
            if (split > 0) staged[i * (THREADS - SPLIT_THREADS) + thread - SPLIT_THREADS] = sums[i];
        }
        barrier();
        if (split > 0) return;
        [[unroll]] for (uint i = 0; i < OWN_DOWN * OWN_ACROSS; i++) {
            [[unroll]] for (uint s = 0; s + 1 < SPLITS; s++) {
                sums[i] += staged[i * (THREADS - SPLIT_THREADS) + s * SPLIT_THREADS + thread];
            }
        }
    }
    [[unroll]] for (uint j = 0; j < OWN_ACROSS; j++) {
        uint column = (across + j * THREADS_ACROSS) * 4;
        vec4 bias = bias_at(column);
        uvec4 residuals[OWN_DOWN];
        [[unroll]] for (uint i = 0; i < OWN_DOWN; i++) residuals[i] = residual_at(down + i * THREADS_DOWN, column);
        [[unroll]] for (uint i = 0; i < OWN_DOWN; i++) {
            finish(down + i * THREADS_DOWN, column, sums[i * OWN_ACROSS + j] + bias, residuals[i]);
        }
    }
    report_saturation();
}
