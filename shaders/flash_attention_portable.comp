#version 450
// Flash attention on any device, without tensor cores. A thread computes some quads of one query's scores, and then
// some quads of its result.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/vector_f32.glsl"
#include "include/flash_attention.glsl"
#include "include/flash_attention_staging.glsl"

const uint PROBABILITY_PITCH = KEY_QUADS + 1;
const uint QUERIES_START = BLOCK_KEYS * PITCH;

// Holds keys and values in turn, followed by the queries.
shared vec4 staged[(BLOCK_KEYS + BLOCK_QUERIES) * PITCH];
shared vec4 probabilities[BLOCK_QUERIES * PROBABILITY_PITCH];

void store_to_shared(uint start, uint rows) {
    REPEAT(i, FETCHES) {
        uint at = (thread + i * THREADS) / HEAD_VECTORS;
        uint vector = (thread + i * THREADS) % HEAD_VECTORS;
        if (at < rows) staged[start + interleave(at, rows) * PITCH + vector] = decode_vector(STORAGE, fetched[i]);
    }
}

void main() {
    locate_thread();
    fetch_queries();
    store_to_shared(QUERIES_START, BLOCK_QUERIES);
    fetch_keys(0);
    vec4 accumulators[THREAD_VALUE_QUADS];
    REPEAT(j, THREAD_VALUE_QUADS) accumulators[j] = vec4(0);

    [[dont_unroll]] for (uint key = 0; key < arguments.key_count; key += BLOCK_KEYS) {
        store_to_shared(0, BLOCK_KEYS);
        barrier();
        fetch_values(key);
        fetch_masks(key);
        REPEAT(i, THREAD_QUADS) scores[i] = vec4(0);
        for (uint k = 0; k < (arguments.head_vectors & 0xffff); k++) {
            vec4 query = staged[QUERIES_START + interleave(row, BLOCK_QUERIES) * PITCH + k];
            REPEAT(i, THREAD_QUADS) {
                [[unroll]] for (uint component = 0; component < 4; component++) {
                    scores[i][component] = add_dot(scores[i][component], query,
                                                   staged[(component * KEY_QUADS + thread_quad(i)) * PITCH + k]);
                }
            }
        }
        float correction = online_softmax(key);
        REPEAT(i, THREAD_QUADS) probabilities[row * PROBABILITY_PITCH + thread_quad(i)] = scores[i];
        store_to_shared(0, BLOCK_KEYS);
        barrier();

        fetch_keys(key + BLOCK_KEYS);
        REPEAT(j, THREAD_VALUE_QUADS) accumulators[j] *= correction;
        for (uint quad = 0; quad < min(KEY_QUADS, CEIL_DIV(arguments.key_count - key, 4)); quad++) {
            vec4 p = probabilities[row * PROBABILITY_PITCH + quad];
            REPEAT(j, THREAD_VALUE_QUADS) {
                [[unroll]] for (uint component = 0; component < 4; component++) {
                    uint at = (component * KEY_QUADS + quad) * PITCH + min(thread_quad(j), VALUE_QUADS - 1);
                    accumulators[j] += p[component] * staged[at];
                }
            }
        }
        barrier();
    }

    float factor = normalizer();
    REPEAT(j, THREAD_VALUE_QUADS) store_result(thread_quad(j), accumulators[j] * factor);
    report_saturation();
}
