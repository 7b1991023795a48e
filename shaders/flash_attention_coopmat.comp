#version 450
// Flash attention on any vendor's tensor cores, through VK_KHR_cooperative_matrix. The layout of a fragment is opaque,
// so scores and probabilities pass through shared memory. Each subgroup owns one fragment's rows and a share of the
// columns. A thread takes the softmax of only one row.

#pragma use_vulkan_memory_model
#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/tensor_cores_coopmat.glsl"
#include "include/flash_attention.glsl"
#include "include/flash_attention_staging.glsl"

const uint SUBGROUPS_M = BLOCK_QUERIES / FRAGMENT_M;
const uint SUBGROUPS_N = THREADS / SUBGROUP_SIZE / SUBGROUPS_M;
const uint HEAD_STEPS = HEAD_DIM / FRAGMENT_K;
const uint STEP_VECTORS = FRAGMENT_K / VECTOR_WIDTH;
const uint KEY_FRAGMENTS = BLOCK_KEYS / FRAGMENT_N / SUBGROUPS_N;
const uint VALUE_FRAGMENTS = HEAD_DIM / FRAGMENT_N;
const uint SUBGROUP_VALUE_FRAGMENTS = CEIL_DIV(VALUE_FRAGMENTS, SUBGROUPS_N);
const uint FRAGMENT_QUADS = FRAGMENT_N / 4;
const uint SUM_PITCH = MAX_OF(BLOCK_KEYS, HEAD_DIM) / 4 + 1;
const uint PROBABILITY_PITCH = KEY_QUADS + 2;

// Holds the queries first, and then keys and values in turn.
shared uvec4 staged[MAX_OF(BLOCK_QUERIES, BLOCK_KEYS) * PITCH];
// Holds the scores, then each row's correction repeated across a fragment, and finally the result.
shared vec4 sums[BLOCK_QUERIES * SUM_PITCH];
shared uvec2 probabilities[BLOCK_QUERIES * PROBABILITY_PITCH];

void store_to_shared(Vector vectors[FETCHES], uint rows) {
    REPEAT(i, FETCHES) {
        uint at = thread + i * THREADS;
        if (at < rows * HEAD_VECTORS) staged[at / HEAD_VECTORS * PITCH + at % HEAD_VECTORS] = vectors[i];
    }
}

void main() {
    locate_thread();
    uint subgroup_row = gl_SubgroupID % SUBGROUPS_M * FRAGMENT_M;
    uint subgroup_n = gl_SubgroupID / SUBGROUPS_M;
    fetch_queries();
    Vector query_vectors[FETCHES];
    REPEAT(i, FETCHES) query_vectors[i] = fetched[i];
    fetch_keys(key_begin);
    store_to_shared(query_vectors, BLOCK_QUERIES);
    barrier();
    FragmentA queries[HEAD_STEPS];
    REPEAT(k, HEAD_STEPS) {
        coopMatLoad(queries[k], staged, subgroup_row * PITCH + k * STEP_VECTORS, PITCH, ROW_MAJOR);
    }
    Accumulator accumulators[SUBGROUP_VALUE_FRAGMENTS];
    REPEAT(j, SUBGROUP_VALUE_FRAGMENTS) accumulators[j] = Accumulator(0.0);
    barrier();

    [[dont_unroll]] for (uint key = key_begin; key < key_end; key += BLOCK_KEYS) {
        store_to_shared(fetched, BLOCK_KEYS);
        barrier();
        fetch_values(key);
        fetch_masks(key);
        REPEAT(j, KEY_FRAGMENTS) {
            uint fragment = subgroup_n * KEY_FRAGMENTS + j;
            Accumulator dots = Accumulator(0.0);
            REPEAT(k, HEAD_STEPS) {
                FragmentB keys;
                coopMatLoad(keys, staged, fragment * FRAGMENT_N * PITCH + k * STEP_VECTORS, PITCH, COLUMN_MAJOR);
                dots = coopMatMulAdd(queries[k], keys, dots);
            }
            coopMatStore(dots, sums, subgroup_row * SUM_PITCH + fragment * FRAGMENT_QUADS, SUM_PITCH, ROW_MAJOR);
        }
        barrier();

        REPEAT(i, THREAD_QUADS) scores[i] = sums[row * SUM_PITCH + thread_quad(i)];
        online_softmax(key);
        REPEAT(i, THREAD_QUADS) probabilities[row * PROBABILITY_PITCH + thread_quad(i)] = pack_f16(scores[i]);
        for (uint quad = thread_in_row; quad < FRAGMENT_QUADS; quad += ROW_THREADS) {
            sums[row * SUM_PITCH + quad] = vec4(corrections[0]);
        }
        store_to_shared(fetched, BLOCK_KEYS);
        barrier();

        fetch_keys(key + BLOCK_KEYS);
        Accumulator factors;
        coopMatLoad(factors, sums, subgroup_row * SUM_PITCH, SUM_PITCH, ROW_MAJOR);
        REPEAT(j, SUBGROUP_VALUE_FRAGMENTS) accumulators[j] = accumulators[j] * factors;
        REPEAT(step, BLOCK_KEYS / FRAGMENT_K) {
            uint k = step * FRAGMENT_K;
            FragmentA p;
            coopMatLoad(p, probabilities, subgroup_row * PROBABILITY_PITCH + k / 4, PROBABILITY_PITCH, ROW_MAJOR);
            REPEAT(j, SUBGROUP_VALUE_FRAGMENTS) {
                uint fragment = min(subgroup_n * SUBGROUP_VALUE_FRAGMENTS + j, VALUE_FRAGMENTS - 1);
                FragmentB values;
                coopMatLoad(values, staged, k * PITCH + fragment * (FRAGMENT_N / VECTOR_WIDTH), PITCH, ROW_MAJOR);
                accumulators[j] = coopMatMulAdd(p, values, accumulators[j]);
            }
        }
        barrier();
    }

    REPEAT(j, SUBGROUP_VALUE_FRAGMENTS) {
        uint fragment = subgroup_n * SUBGROUP_VALUE_FRAGMENTS + j;
        uint at = subgroup_row * SUM_PITCH + fragment * FRAGMENT_QUADS;
        if (fragment < VALUE_FRAGMENTS) coopMatStore(accumulators[j], sums, at, SUM_PITCH, ROW_MAJOR);
    }
    normalize_rows();
    REPEAT(i, THREAD_VALUE_QUADS) {
        if (thread_quad(i) < VALUE_QUADS) store_result(0, thread_quad(i), sums[row * SUM_PITCH + thread_quad(i)]);
    }
    report_saturation();
}
