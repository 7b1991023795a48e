#version 450
// Flash attention on NVIDIA's tensor cores, entirely in registers. A warp takes sixteen queries through its share of
// the keys. A lane holds two of those queries, and their scores for four adjacent keys of every sixteen. That is also
// the layout of an A fragment, so the probabilities feed the second matmul without moving.

#pragma use_vulkan_memory_model
#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/tensor_cores_mma.glsl"
#include "include/flash_attention.glsl"

// A slice is 32 elements of a head. A step is sixteen of the `BLOCK_KEYS` keys that a warp takes at a time. `SPLIT_KV`
// sets of warps each take a share of the keys, and merge their results at the end.
const uint SPLIT_WARPS = BLOCK_QUERIES / 16;
const uint SPLIT_KV = THREADS / WARP_SIZE / SPLIT_WARPS;
const uint HEAD_SLICES = HEAD_DIM / 32;
const uint KEY_STEPS = BLOCK_KEYS / 16;

const uint MERGE_THREADS = SPLIT_KV > 1 ? THREADS : 1;
shared vec4 split_accumulators[MERGE_THREADS * HEAD_SLICES * 4];
shared vec4 split_softmax[MERGE_THREADS];

// Each of these pairs holds the lane's upper query, and then its lower one.
uvec2 lane_queries;
vec2 running_max;
vec2 running_sum;
uvec4 queries[HEAD_SLICES * 2];
uvec4 keys[KEY_STEPS * 2 * HEAD_SLICES];
uvec4 masks[KEY_STEPS * 2];
uvec2 values[KEY_STEPS * 4 * HEAD_SLICES];
vec4 scores[KEY_STEPS * 2];
vec4 accumulators[HEAD_SLICES * 4];

uvec4 fetch_slice(Address base, uint start, uint slice) {
    uvec4 vector = uvec4(0);
    if (slice * 4 + THREAD_IN_GROUP < (arguments.head_vectors & 0xffff)) {
        vector = WordQuads(base).at[start + slice * 4 + THREAD_IN_GROUP];
    }
    return vector;
}

void fetch_block(uint first) {
    REPEAT(j, KEY_STEPS * 2) {
        uint key = min(first + j / 2 * 16 + GROUP_ID / 2 * 4 + j % 2 * 2 + GROUP_ID % 2, arguments.key_count - 1);
        REPEAT(s, HEAD_SLICES) {
            keys[j * HEAD_SLICES + s] = fetch_slice(arguments.keys, row_start(arguments.key_strides, key), s);
        }
    }
    // A lane loads the values of its four keys: four adjacent elements of each slice.
    REPEAT(j, KEY_STEPS * 4) {
        uint key = first + j / 4 * 16 + THREAD_IN_GROUP * 4 + j % 4;
        uint start = 2 * row_start(arguments.value_strides, key) + GROUP_ID;
        REPEAT(s, HEAD_SLICES) {
            bool exists = key < arguments.key_count && s * 4 + GROUP_ID / 2 < arguments.head_vectors >> 16;
            values[j * HEAD_SLICES + s] = uvec2(0);
            if (exists) values[j * HEAD_SLICES + s] = WordPairs(arguments.values).at[start + s * 8];
        }
    }
    REPEAT(i, KEY_STEPS * 2) masks[i] = uvec4(0);
    if ((arguments.flags & HAS_MASK) == 0) return;
    REPEAT(i, KEY_STEPS * 2) masks[i] = fetch_mask(lane_queries[i % 2], first + i / 2 * 16 + THREAD_IN_GROUP * 4);
}

void compute_scores(uint step, uint key) {
    vec4 dots[2] = vec4[](vec4(0), vec4(0));
    REPEAT(s, HEAD_SLICES) {
        uvec4 upper = queries[2 * s];
        uvec4 lower = queries[2 * s + 1];
        REPEAT(j, 2) {
            uvec4 vector = keys[(2 * step + j) * HEAD_SLICES + s];
            dots[j] = mma(uvec4(upper.xy, lower.xy).xzyw, vector.xy, dots[j]);
            dots[j] = mma(uvec4(upper.zw, lower.zw).xzyw, vector.zw, dots[j]);
        }
    }
    [[unroll]] for (uint i = 0; i < 2; i++) {
        vec4 lane_values = i == 0 ? vec4(dots[0].xy, dots[1].xy) : vec4(dots[0].zw, dots[1].zw);
        lane_values = scores_of(lane_values, decode_floats(MASK_STORAGE, masks[2 * step + i]), key);
        running_max[i] = max(running_max[i], max(max(lane_values.x, lane_values.y), max(lane_values.z, lane_values.w)));
        scores[2 * step + i] = lane_values;
    }
}

// The amount subtracted from scores before `exp`: the running maximum, or 0 while every score is masked.
vec2 softmax_shift() {
    return mix(running_max, vec2(0), equal(running_max, vec2(-INFINITY)));
}

void accumulate_values(uint step) {
    vec4 upper = exp(scores[2 * step] - softmax_shift().x);
    vec4 lower = exp(scores[2 * step + 1] - softmax_shift().y);
    running_sum += vec4(1) * mat2x4(upper, lower);
    uvec4 probabilities = uvec4(pack_f16(upper), pack_f16(lower)).xzyw;
    REPEAT(j, HEAD_SLICES * 2) {
        // A word of `values` holds two elements of one key, but a word of a B fragment holds one element of two keys.
        uint at = 4 * step * HEAD_SLICES + j / 2;
        uvec2 even = uvec2(values[at][j % 2], values[at + 2 * HEAD_SLICES][j % 2]);
        uvec2 odd = uvec2(values[at + HEAD_SLICES][j % 2], values[at + 3 * HEAD_SLICES][j % 2]);
        accumulators[2 * j] = mma(probabilities, (even & 0xffffu) | odd << 16, accumulators[2 * j]);
        accumulators[2 * j + 1] = mma(probabilities, even >> 16 | (odd & 0xffff0000u), accumulators[2 * j + 1]);
    }
}

// Merges the accumulators and softmax sums of all splits. Each split keeps only the slices that it will store.
void merge_splits(uint split) {
    uint thread = WARP * WARP_SIZE + LANE;
    uint first = thread % (SPLIT_WARPS * WARP_SIZE);
    split_softmax[thread] = vec4(running_max, running_sum);
    REPEAT(i, HEAD_SLICES * 4) split_accumulators[i * THREADS + thread] = accumulators[i];
    barrier();
    REPEAT(s, SPLIT_KV) running_max = max(running_max, split_softmax[first + s * SPLIT_WARPS * WARP_SIZE].xy);
    running_sum = vec2(0);
    REPEAT(i, HEAD_SLICES * 4) accumulators[i] = vec4(0);
    REPEAT(s, SPLIT_KV) {
        uint other = first + s * SPLIT_WARPS * WARP_SIZE;
        vec2 correction = exp(split_softmax[other].xy - softmax_shift());
        running_sum += split_softmax[other].zw * correction;
        REPEAT(i, HEAD_SLICES * 4) {
            if (i / 4 % SPLIT_KV == split) accumulators[i] += split_accumulators[i * THREADS + other] * correction.xxyy;
        }
    }
}

void main() {
    locate_tile();
    uint split = WARP / SPLIT_WARPS;
    uint value_vectors = arguments.head_vectors >> 16;
    lane_queries = first_query + WARP % SPLIT_WARPS * 16 + GROUP_ID + uvec2(0, 8);
    REPEAT(i, HEAD_SLICES * 2) {
        uint start = row_start(arguments.query_strides, min(lane_queries[i % 2], arguments.query_count - 1));
        queries[i] = fetch_slice(arguments.queries, start, i / 2);
    }
    REPEAT(i, HEAD_SLICES * 4) accumulators[i] = vec4(0);
    running_max = vec2(-INFINITY);
    running_sum = vec2(0);

    [[dont_unroll]] for (uint block = 0; block < arguments.key_count; block += SPLIT_KV * BLOCK_KEYS) {
        uint first = block + split * BLOCK_KEYS;
        fetch_block(first);
        vec2 old_max = running_max;
        REPEAT(step, KEY_STEPS) compute_scores(step, first + step * 16 + THREAD_IN_GROUP * 4);
        running_max = max(running_max, shuffle_xor(running_max, 1));
        running_max = max(running_max, shuffle_xor(running_max, 2));
        vec2 correction = exp(old_max - softmax_shift());
        running_sum *= correction;
        REPEAT(i, HEAD_SLICES * 4) accumulators[i] *= correction.xxyy;
        REPEAT(step, KEY_STEPS) accumulate_values(step);
    }
    running_sum += shuffle_xor(running_sum, 1);
    running_sum += shuffle_xor(running_sum, 2);
    if (SPLIT_KV > 1) merge_splits(split);

    REPEAT(s, HEAD_SLICES) {
        if (s % SPLIT_KV != split || s * 4 + THREAD_IN_GROUP >= value_vectors) continue;
        mat4 lane_values = transpose(mat4(accumulators[4 * s], accumulators[4 * s + 1], accumulators[4 * s + 2],
                                     accumulators[4 * s + 3]));
        [[unroll]] for (uint i = 0; i < 2; i++) {
            if (lane_queries[i] >= arguments.query_count) break;
            float factor = normalizer_of(running_sum[i]);
            uint result_row = (batch * arguments.query_count + lane_queries[i]) * arguments.heads + head;
            vec4 low = saturate(F16, lane_values[2 * i] * factor, 4);
            vec4 high = saturate(F16, lane_values[2 * i + 1] * factor, 4);
            WordQuads(arguments.result).at[result_row * value_vectors + s * 4 + THREAD_IN_GROUP] =
                Vector(pack_f16(low), pack_f16(high));
        }
    }
    report_saturation();
}
