#version 450
// Matmul (GEMM) and implicit-GEMM convolution on any device, without tensor cores. Tiles pass through shared memory,
// and each thread accumulates a block of the result in registers. The build for INTEGERS uses packed dot products.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/functions.glsl"
#ifdef INTEGERS
#include "include/vector_codes.glsl"
#else
#include "include/vector_f32.glsl"
#endif
#include "include/matmul.glsl"
#include "include/matmul_staging.glsl"

// A thread's part of the tile: rows along M, and quads of four columns along N.
layout(constant_id = 9) const uint THREAD_ROWS = 4;
layout(constant_id = 10) const uint THREAD_QUADS = 1;

const uint TILE_QUADS = TILE_N / 4;
const uint THREADS_M = TILE_M / THREAD_ROWS;
const uint THREADS_N = TILE_QUADS / THREAD_QUADS;

shared Vector staged[MAX_OF((TILE_M + TILE_N) * PITCH, (SPLIT_K - 1) * TILE_M * TILE_QUADS)];

void store_to_shared() {
    REPEAT(i, B_FETCHES) {
        uint row = TILE_M + interleave(fetch_row + i * FETCH_SPACING, TILE_N);
        if (fetches(i, TILE_N)) staged[row * PITCH + fetch_k] = b_vector(i);
    }
    REPEAT(i, A_FETCHES) {
        if (fetches(i, TILE_M)) staged[(fetch_row + i * FETCH_SPACING) * PITCH + fetch_k] = a_vector(i);
    }
}

void main() {
    uint thread = gl_LocalInvocationIndex;
    locate_fetches(thread);
    fetch_tiles(0);
    start_row_sums();

    uint thread_n = thread % THREADS_N;
    uint thread_m = thread / THREADS_N % THREADS_M;
    uint split = thread / (THREADS_N * THREADS_M);
    Sums accumulators[THREAD_ROWS * THREAD_QUADS];
    [[unroll]] for (uint i = 0; i < THREAD_ROWS * THREAD_QUADS; i++) accumulators[i] = Sums(0);

    [[dont_unroll]] for (uint vector = 0; vector < k_vectors; vector += TILE_K_VECTORS) {
        store_to_shared();
        add_to_row_sums();
        barrier();
        fetch_tiles(vector + TILE_K_VECTORS);
        REPEAT(step, TILE_K_VECTORS / SPLIT_K) {
            uint k = split * (TILE_K_VECTORS / SPLIT_K) + step;
            Vector a[THREAD_ROWS];
            [[unroll]] for (uint i = 0; i < THREAD_ROWS; i++) a[i] = staged[(thread_m + i * THREADS_M) * PITCH + k];
            [[unroll]] for (uint j = 0; j < THREAD_QUADS; j++) {
                [[unroll]] for (uint component = 0; component < 4; component++) {
                    Vector b = staged[(TILE_M + component * TILE_QUADS + thread_n + j * THREADS_N) * PITCH + k];
                    [[unroll]] for (uint i = 0; i < THREAD_ROWS; i++) {
                        accumulators[i * THREAD_QUADS + j][component] =
                            add_dot(accumulators[i * THREAD_QUADS + j][component], a[i], b);
                    }
                }
            }
        }
        barrier();
    }

    publish_row_sums();

    // The split-K reduction: the first split adds the sums of the others.
    if (SPLIT_K > 1) {
        const uint SPLIT_THREADS = THREADS / SPLIT_K;
        [[unroll]] for (uint i = 0; i < THREAD_ROWS * THREAD_QUADS; i++) {
            if (split > 0) staged[i * (THREADS - SPLIT_THREADS) + thread - SPLIT_THREADS] = Vector(accumulators[i]);
        }
        barrier();
        if (split > 0) return;
        [[unroll]] for (uint i = 0; i < THREAD_ROWS * THREAD_QUADS; i++) {
            [[unroll]] for (uint s = 0; s + 1 < SPLIT_K; s++) {
                accumulators[i] += Sums(staged[i * (THREADS - SPLIT_THREADS) + s * SPLIT_THREADS + thread]);
            }
        }
    }
    [[unroll]] for (uint j = 0; j < THREAD_QUADS; j++) {
        uint column = (thread_n + j * THREADS_N) * 4;
        ColumnTerms terms = column_terms(column);
        uvec4 residuals[THREAD_ROWS];
        [[unroll]] for (uint i = 0; i < THREAD_ROWS; i++) {
            residuals[i] = residual_of_sums(thread_m + i * THREADS_M, column);
        }
        [[unroll]] for (uint i = 0; i < THREAD_ROWS; i++) {
            finish_sums(thread_m + i * THREADS_M, column, accumulators[i * THREAD_QUADS + j], terms, residuals[i]);
        }
    }
    report_saturation();
}
