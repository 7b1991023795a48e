#version 450
// Attention on the matrix units. Where a fragment keeps its elements is the driver's secret, so scores and weights pass
// through shared memory. Each subgroup owns one fragment's rows, and a share of the columns.

#pragma use_vulkan_memory_model
#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/matrix.glsl"
#include "include/attention.glsl"
#include "include/attention_staging.glsl"

const uint GROUPS_DOWN = ROWS / FRAGMENT_ROWS, GROUPS_ACROSS = THREADS / SUBGROUP / GROUPS_DOWN;
const uint DEPTH_STEPS = DEPTH / FRAGMENT_DEPTH, STEP_CHUNKS = FRAGMENT_DEPTH / CHUNK;
const uint OWN_KEYS = KEYS / FRAGMENT_COLUMNS / GROUPS_ACROSS;
const uint VALUE_FRAGMENTS = DEPTH / FRAGMENT_COLUMNS, OWN_VALUES = CEIL_DIV(VALUE_FRAGMENTS, GROUPS_ACROSS);
const uint FRAGMENT_QUADS = FRAGMENT_COLUMNS / 4;
const uint SUM_PITCH = LARGER(KEYS, DEPTH) / 4 + 1, WEIGHT_PITCH = KEY_QUADS + 2;

// Queries, keys and values in turn.
shared uvec4 staged[LARGER(ROWS, KEYS) * PITCH];
// Scores, then each row's correction repeated across a fragment, and at the end the result.
shared vec4 sums[ROWS * SUM_PITCH];
shared uvec2 weights[ROWS * WEIGHT_PITCH];

void stash(Chunk chunks[FETCHES], uint rows) {
    REPEAT(i, FETCHES) {
        uint at = thread + i * THREADS;
        if (at < rows * STAGED_CHUNKS) staged[at / STAGED_CHUNKS * PITCH + at % STAGED_CHUNKS] = chunks[i];
    }
}

void main() {
    locate();
    uint top = gl_SubgroupID % GROUPS_DOWN * FRAGMENT_ROWS, across = gl_SubgroupID / GROUPS_DOWN;
    fetch_queries();
    Chunk query_chunks[FETCHES];
    REPEAT(i, FETCHES) query_chunks[i] = fetched[i];
    fetch_keys(0);
    stash(query_chunks, ROWS);
    barrier();
    LeftFragment queries[DEPTH_STEPS];
    REPEAT(k, DEPTH_STEPS) {
        coopMatLoad(queries[k], staged, top * PITCH + k * STEP_CHUNKS, PITCH, ROW_MAJOR);
    }
    Sums results[OWN_VALUES];
    REPEAT(j, OWN_VALUES) results[j] = Sums(0.0);
    barrier();

    [[dont_unroll]] for (uint key = 0; key < arguments.key_count; key += KEYS) {
        stash(fetched, KEYS);
        barrier();
        fetch_values(key);
        fetch_masks(key);
        REPEAT(j, OWN_KEYS) {
            uint fragment = across * OWN_KEYS + j;
            Sums products = Sums(0.0);
            REPEAT(k, DEPTH_STEPS) {
                RightFragment keys;
                coopMatLoad(keys, staged, fragment * FRAGMENT_COLUMNS * PITCH + k * STEP_CHUNKS, PITCH, COLUMN_MAJOR);
                products = coopMatMulAdd(queries[k], keys, products);
            }
            coopMatStore(products, sums, top * SUM_PITCH + fragment * FRAGMENT_QUADS, SUM_PITCH, ROW_MAJOR);
        }
        barrier();

        REPEAT(i, OWN_QUADS) scores[i] = sums[row * SUM_PITCH + own_quad(i)];
        float correction = soften(key);
        REPEAT(i, OWN_QUADS) weights[row * WEIGHT_PITCH + own_quad(i)] = narrow(scores[i]);
        for (uint quad = part; quad < FRAGMENT_QUADS; quad += PARTS) sums[row * SUM_PITCH + quad] = vec4(correction);
        stash(fetched, KEYS);
        barrier();

        fetch_keys(key + KEYS);
        Sums corrections;
        coopMatLoad(corrections, sums, top * SUM_PITCH, SUM_PITCH, ROW_MAJOR);
        REPEAT(j, OWN_VALUES) results[j] = results[j] * corrections;
        REPEAT(step, KEYS / FRAGMENT_DEPTH) {
            uint k = step * FRAGMENT_DEPTH;
            LeftFragment shares;
            coopMatLoad(shares, weights, top * WEIGHT_PITCH + k / 4, WEIGHT_PITCH, ROW_MAJOR);
            REPEAT(j, OWN_VALUES) {
                uint fragment = min(across * OWN_VALUES + j, VALUE_FRAGMENTS - 1);
                RightFragment values;
                coopMatLoad(values, staged, k * PITCH + fragment * (FRAGMENT_COLUMNS / CHUNK), PITCH, ROW_MAJOR);
                results[j] = coopMatMulAdd(shares, values, results[j]);
            }
        }
        barrier();
    }

    REPEAT(j, OWN_VALUES) {
        uint fragment = across * OWN_VALUES + j, at = top * SUM_PITCH + fragment * FRAGMENT_QUADS;
        if (fragment < VALUE_FRAGMENTS) coopMatStore(results[j], sums, at, SUM_PITCH, ROW_MAJOR);
    }
    float factor = normalizer();
    REPEAT(i, OWN_VALUE_QUADS) {
        if (own_quad(i) < VALUE_QUADS) store_result(own_quad(i), sums[row * SUM_PITCH + own_quad(i)] * factor);
    }
    report_saturation();
}
