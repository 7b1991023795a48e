#version 450
// Attention on any device. A thread computes its own scores, and then its own runs of the row's result.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/portable.glsl"
#include "include/attention.glsl"
#include "include/attention_staging.glsl"

const uint WEIGHT_PITCH = KEY_QUADS + 1;
const uint QUERIES = KEYS * PITCH;

// Keys and values in turn, and after them the queries.
shared vec4 staged[(KEYS + ROWS) * PITCH];
shared vec4 weights[ROWS * WEIGHT_PITCH];

void stash(uint start, uint rows) {
    REPEAT(i, FETCHES) {
        uint at = (thread + i * THREADS) / STAGED_CHUNKS, chunk = (thread + i * THREADS) % STAGED_CHUNKS;
        if (at < rows) staged[start + interleave(at, rows) * PITCH + chunk] = decode_chunk(STORAGE, fetched[i]);
    }
}

void main() {
    locate();
    fetch_queries();
    stash(QUERIES, ROWS);
    fetch_keys(0);
    vec4 results[OWN_VALUE_QUADS];
    REPEAT(j, OWN_VALUE_QUADS) results[j] = vec4(0);

    [[dont_unroll]] for (uint key = 0; key < arguments.key_count; key += KEYS) {
        stash(0, KEYS);
        barrier();
        fetch_values(key);
        fetch_masks(key);
        REPEAT(i, OWN_QUADS) scores[i] = vec4(0);
        for (uint k = 0; k < (arguments.depths & 0xffff); k++) {
            vec4 query = staged[QUERIES + interleave(row, ROWS) * PITCH + k];
            REPEAT(i, OWN_QUADS) {
                [[unroll]] for (uint lane = 0; lane < 4; lane++) {
                    scores[i][lane] =
                        add_dot(scores[i][lane], query, staged[(lane * KEY_QUADS + own_quad(i)) * PITCH + k]);
                }
            }
        }
        float correction = soften(key);
        REPEAT(i, OWN_QUADS) weights[row * WEIGHT_PITCH + own_quad(i)] = scores[i];
        stash(0, KEYS);
        barrier();

        fetch_keys(key + KEYS);
        REPEAT(j, OWN_VALUE_QUADS) results[j] *= correction;
        for (uint quad = 0; quad < min(KEY_QUADS, CEIL_DIV(arguments.key_count - key, 4)); quad++) {
            vec4 shares = weights[row * WEIGHT_PITCH + quad];
            REPEAT(j, OWN_VALUE_QUADS) {
                [[unroll]] for (uint lane = 0; lane < 4; lane++) {
                    uint at = (lane * KEY_QUADS + quad) * PITCH + min(own_quad(j), VALUE_QUADS - 1);
                    results[j] += shares[lane] * staged[at];
                }
            }
        }
        barrier();
    }

    float factor = normalizer();
    REPEAT(j, OWN_VALUE_QUADS) store_result(own_quad(j), results[j] * factor);
    report_saturation();
}
