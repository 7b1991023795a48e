#version 450
// Matrix-vector products (GEMV): a matmul of a few rows, on any device. Reading `b` takes all the time, so its loads go
// straight to registers. `SPLIT_K` threads share four columns, and add their sums at the end.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/functions.glsl"
#include "include/vector_f32.glsl"
#include "include/matmul.glsl"

// The quads in the vectors that the arguments' strides count: 2 in the matrix tier, and otherwise 1.
layout(constant_id = 9) const uint VECTOR_QUADS = 1;

// The vectors of each row and column that a thread loads in one iteration.
const uint STEPS = TILE_K / (4 * VECTOR_QUADS * SPLIT_K);
// The sums are added up in two rounds, each of so many terms. This is the square root of `SPLIT_K`.
const uint FAN_IN = 8;

shared vec4 partial_sums[TILE_M * THREADS];

uvec4 fetch_along_k(uint storage, Address base, uint start, uint vector) {
    uvec4 fetched = uvec4(0);
    if (vector * VECTOR_QUADS < k_vectors) {
        fetched = VECTOR_QUADS == 2 ? WordQuads(base).at[start + vector] : fetch_aligned(storage, base, start + vector);
    }
    return fetched;
}

uvec4 fetch_column(uint start, uint vector) {
    if (!QUANTIZED) return fetch_along_k(B_STORAGE, arguments.b, start, vector);
    uvec4 fetched = uvec4(0);
    if (vector * VECTOR_QUADS < k_vectors) {
        fetched = fetch_codes(arguments.b, start, arguments.b_row_stride, vector * 4 * VECTOR_QUADS, 4 * VECTOR_QUADS);
    }
    return fetched;
}

vec4 mask_quad(vec4 x, uint quad) {
    return RAGGED_K ? keep_first(x, int(arguments.channels - 4 * quad)) : x;
}

// These two decode quad number `quad` of K, which lies in `fetched`.
vec4 decode_quad(uint storage, uvec4 fetched, uint quad, uint quad_in_vector) {
    return mask_quad(decode_floats(storage, quad_in_vector == 0 ? fetched : fetched.zwxy), quad);
}

vec4 decode_column(uvec4 fetched, uint quad, uint quad_in_vector) {
    if (QUANTIZED) return mask_quad(decode_codes(fetched, quad_in_vector), quad);
    return decode_quad(B_STORAGE, fetched, quad, quad_in_vector);
}

// Adds `FAN_IN` of `partial_sums` that are `spacing` apart, and leaves their sum in the place of the first.
vec4 add_partial_sums(uint first, uint spacing) {
    vec4 sum = partial_sums[first];
    REPEAT(i, FAN_IN - 1) sum += partial_sums[first + (i + 1) * spacing];
    partial_sums[first] = sum;
    return sum;
}

void main() {
    locate_tile();
    uint thread = gl_LocalInvocationIndex;
    uint split = thread % SPLIT_K;
    uint column = thread / SPLIT_K * 4;
    // The first threads of each set each finish one row.
    vec4 bias = bias_at(column);
    uvec4 residual = residual_at(min(split, TILE_M - 1), column);

    vec4 sums[TILE_M];
    REPEAT(i, TILE_M) sums[i] = vec4(0);
    [[dont_unroll]] for (uint first = split; first * VECTOR_QUADS < k_vectors; first += STEPS * SPLIT_K) {
        uvec4 columns[STEPS * 4];
        REPEAT(i, STEPS * 4) {
            uint n = min(first_column + column + i % 4, arguments.n - 1);
            uint start = batch * arguments.b_batch_stride + n * arguments.b_row_stride;
            columns[i] = fetch_column(start, first + i / 4 * SPLIT_K);
        }
        uvec4 rows[STEPS * TILE_M];
        REPEAT(i, STEPS * TILE_M) {
            uint m = min(first_row + i % TILE_M, arguments.m - 1);
            uint start = batch * arguments.a_batch_stride + m * arguments.a_row_stride;
            rows[i] = fetch_along_k(STORAGE, arguments.a, start, first + i / TILE_M * SPLIT_K);
        }
        REPEAT(step, STEPS) REPEAT(part, VECTOR_QUADS) {
            uint quad = (first + step * SPLIT_K) * VECTOR_QUADS + part;
            REPEAT(i, TILE_M) {
                vec4 a = decode_quad(STORAGE, rows[step * TILE_M + i], quad, part);
                [[unroll]] for (uint j = 0; j < 4; j++) {
                    sums[i][j] = add_dot(sums[i][j], a, decode_column(columns[step * 4 + j], quad, part));
                }
            }
        }
    }

    REPEAT(i, TILE_M) partial_sums[i * THREADS + thread] = sums[i];
    barrier();
    uint set_start = thread - split;
    if (split < TILE_M * FAN_IN) add_partial_sums(split / FAN_IN * THREADS + set_start + split % FAN_IN, FAN_IN);
    barrier();
    if (split < TILE_M) finish_quad(split, column, add_partial_sums(split * THREADS + set_start, 1) + bias, residual);
    report_saturation();
}
