#version 450
// Flash attention on any device, without tensor cores. A thread computes some quads of a few queries' scores, and
// then some quads of their results.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/vector_f32.glsl"
#include "include/flash_attention.glsl"
#include "include/flash_attention_staging.glsl"

const uint PROBABILITY_PITCH = KEY_QUADS + 1;
const uint THREAD_SUMS = THREAD_VALUE_QUADS * THREAD_ROWS;
const uint QUERIES_START = BLOCK_KEYS * PITCH;

// Holds keys and values in turn, followed by the queries.
shared vec4 staged[(BLOCK_KEYS + BLOCK_QUERIES) * PITCH];
shared vec4 probabilities[BLOCK_QUERIES * PROBABILITY_PITCH];

vec4 accumulators[THREAD_SUMS];

void store_to_shared(uint start, uint rows) {
    REPEAT(i, FETCHES) {
        uint at = (thread + i * THREADS) / HEAD_VECTORS;
        uint vector = (thread + i * THREADS) % HEAD_VECTORS;
        if (at < rows) staged[start + interleave(at, rows) * PITCH + vector] = decode_vector(STORAGE, fetched[i]);
    }
}

// Where this thread's `r`th row is among the staged queries.
uint staged_row(uint r) {
    return interleave(row + r, BLOCK_QUERIES);
}

// Where the probabilities of this thread's `r`th row start. Neighbouring threads' rows lie in different banks.
uint probability_row(uint r) {
    return (r * (BLOCK_QUERIES / THREAD_ROWS) + row / THREAD_ROWS) * PROBABILITY_PITCH;
}

// Adds vector `k` of the head to the dot products of this thread's queries and keys.
void multiply_keys(uint k) {
    vec4 queries[THREAD_ROWS];
    REPEAT(r, THREAD_ROWS) queries[r] = staged[QUERIES_START + staged_row(r) * PITCH + k];
    REPEAT(i, THREAD_QUADS) {
        [[unroll]] for (uint component = 0; component < 4; component++) {
            vec4 key = staged[(component * KEY_QUADS + thread_quad(i)) * PITCH + k];
            REPEAT(r, THREAD_ROWS) {
                uint at = r * THREAD_QUADS + i;
                scores[at][component] = add_dot(scores[at][component], queries[r], key);
            }
        }
    }
}

// Adds the values of a quad of keys to the accumulators.
void multiply_values(uint quad) {
    vec4 weights[THREAD_ROWS];
    REPEAT(r, THREAD_ROWS) weights[r] = probabilities[probability_row(r) + quad];
    REPEAT(j, THREAD_VALUE_QUADS) {
        [[unroll]] for (uint component = 0; component < 4; component++) {
            vec4 value = staged[(component * KEY_QUADS + quad) * PITCH + min(thread_quad(j), VALUE_QUADS - 1)];
            REPEAT(r, THREAD_ROWS) accumulators[j * THREAD_ROWS + r] += weights[r][component] * value;
        }
    }
}

void main() {
    locate_thread();
    fetch_queries();
    store_to_shared(QUERIES_START, BLOCK_QUERIES);
    fetch_keys(key_begin);
    REPEAT(i, THREAD_SUMS) accumulators[i] = vec4(0);

    [[dont_unroll]] for (uint key = key_begin; key < key_end; key += BLOCK_KEYS) {
        store_to_shared(0, BLOCK_KEYS);
        barrier();
        fetch_values(key);
        fetch_masks(key);
        REPEAT(i, THREAD_SCORES) scores[i] = vec4(0);
        for (uint k = 0; k < (arguments.head_vectors & 0xffff); k++) multiply_keys(k);
        online_softmax(key);
        REPEAT(i, THREAD_SCORES) {
            probabilities[probability_row(i / THREAD_QUADS) + thread_quad(i % THREAD_QUADS)] = scores[i];
        }
        store_to_shared(0, BLOCK_KEYS);
        barrier();

        fetch_keys(key + BLOCK_KEYS);
        REPEAT(i, THREAD_SUMS) accumulators[i] *= corrections[i % THREAD_ROWS];
        uint quads = min(KEY_QUADS, CEIL_DIV(key_end - key, 4));
        for (uint quad = 0; quad < quads; quad++) multiply_values(quad);
        barrier();
    }

    normalize_rows();
    REPEAT(i, THREAD_SUMS) store_result(i % THREAD_ROWS, thread_quad(i / THREAD_ROWS), accumulators[i]);
    report_saturation();
}
