#version 450
// Flash attention on NVIDIA's tensor cores, with the scores in registers. A warp takes fragments of sixteen queries
// through its share of the keys. A lane holds two queries of each fragment, and their scores for four adjacent keys of
// every sixteen. That is also the layout of an A fragment, so the probabilities feed the second matmul without moving.

#pragma use_vulkan_memory_model
#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/tensor_cores_mma.glsl"
#include "include/flash_attention.glsl"
#include "include/flash_attention_fragments.glsl"

// The fragments of queries that each warp takes.
layout(constant_id = 7) const uint FRAGMENTS = 1;

// `SPLIT_KV` sets of warps each take a share of the keys, and merge their results at the end. That needs one fragment
// to a warp, and no staging.
const uint SPLIT_WARPS = BLOCK_QUERIES / (16 * FRAGMENTS);
const uint SPLIT_KV = WARPS / SPLIT_WARPS;
const uint LANE_QUERIES = 2 * FRAGMENTS;
const uint FRAGMENT_SUMS = HEAD_SLICES * 4;
const float LOG2_E = 1.44269504;

const uint MERGE_THREADS = SPLIT_KV > 1 ? THREADS : 1;
shared vec4 split_sums[MERGE_THREADS * FRAGMENT_SUMS];
// The maximum and the sum of each thread's upper query, and then those of its lower one.
shared vec2 split_softmax[2 * MERGE_THREADS];
// For each buffer of `staged`, the first key of the latest block in it that some query needs.
shared uint needed_block[2];

// The lane's queries are eight apart: the upper and the lower one of each fragment in turn.
uint first_lane_query;
uvec2 seen[LANE_QUERIES];
vec2 running_max[FRAGMENTS];
vec2 running_sum[FRAGMENTS];
uvec4 queries[HEAD_SLICES * LANE_QUERIES];
uvec4 masks[KEY_STEPS * LANE_QUERIES];
vec4 scores[KEY_STEPS * LANE_QUERIES];
vec4 accumulators[FRAGMENTS * FRAGMENT_SUMS];

// The query of `queries[i]`, `scores[i]` and `masks[i]`.
uint lane_query(uint i) {
    return first_lane_query + i % LANE_QUERIES * 8;
}

// The first of this lane's four keys for `scores[i]` and `masks[i]`, counted from the block's start.
uint lane_key(uint i) {
    return i / LANE_QUERIES * 16 + THREAD_IN_GROUP * 4;
}

void fetch_masks(uint first) {
    if (!HAS_MASK) return;
    // With the test outside the loops, there are no branches between the loads.
    [[dont_flatten]] if (is_mask_aligned()) {
        REPEAT(i, KEY_STEPS * LANE_QUERIES) masks[i] = fetch_mask(lane_query(i), first + lane_key(i), true);
    } else {
        REPEAT(i, KEY_STEPS * LANE_QUERIES) masks[i] = fetch_mask(lane_query(i), first + lane_key(i), false);
    }
}

// Without a mask, scores are kept multiplied by `LOG2_E`. A large mask would overflow.
vec4 scores_of(vec4 dots, uint i) {
    if (HAS_MASK) return dots * arguments.scale + decode_floats(MASK_STORAGE, masks[i]);
    // If this were fused with the subtraction of the maximum, a huge score could end up far above it.
    precise vec4 scaled = dots * (arguments.scale * LOG2_E);
    return scaled;
}

#define EXP_OF_SCORE(x) (HAS_MASK ? exp(x) : exp2(x))

// Adds a slice of the head to the dot products of each fragment of queries with half `j` of a step's keys.
void multiply_keys(uint step, uint slice, uint j, inout vec4 dots[LANE_QUERIES]) {
    uvec4 fragments = key_fragments(step * HEAD_SLICES + slice, j);
    REPEAT(f, FRAGMENTS) {
        uvec4 upper = queries[slice * LANE_QUERIES + 2 * f];
        uvec4 lower = queries[slice * LANE_QUERIES + 2 * f + 1];
        dots[2 * f + j] = mma(uvec4(upper.xy, lower.xy).xzyw, fragments.xy, dots[2 * f + j]);
        dots[2 * f + j] = mma(uvec4(upper.zw, lower.zw).xzyw, fragments.zw, dots[2 * f + j]);
    }
}

void compute_scores(uint step) {
    vec4 dots[LANE_QUERIES];
    REPEAT(i, LANE_QUERIES) dots[i] = vec4(0);
    UNROLL(slice, HEAD_SLICES, REPEAT(j, 2) multiply_keys(step, slice, j, dots));
    REPEAT(f, FRAGMENTS) {
        uint at = step * LANE_QUERIES + 2 * f;
        scores[at] = scores_of(vec4(dots[2 * f].xy, dots[2 * f + 1].xy), at);
        scores[at + 1] = scores_of(vec4(dots[2 * f].zw, dots[2 * f + 1].zw), at + 1);
    }
}

// The amount subtracted from scores before `exp`: the running maximum, or 0 while every score is masked.
vec2 shift_for(vec2 maximum) {
    return mix(maximum, vec2(0), equal(maximum, vec2(-INFINITY)));
}

// Raises a fragment's running maximum to that of its new scores, and rescales its sums to match.
void update_maximum(uint fragment) {
    vec2 old_max = running_max[fragment];
    vec2 new_max = old_max;
    REPEAT(step, KEY_STEPS) {
        vec4 upper = scores[step * LANE_QUERIES + 2 * fragment];
        vec4 lower = scores[step * LANE_QUERIES + 2 * fragment + 1];
        vec4 pairs = max(vec4(upper.xy, lower.xy), vec4(upper.zw, lower.zw));
        new_max = max(new_max, max(pairs.xz, pairs.yw));
    }
    new_max = max(new_max, shuffle_xor(new_max, 1));
    running_max[fragment] = max(new_max, shuffle_xor(new_max, 2));
    vec2 correction = EXP_OF_SCORE(old_max - shift_for(running_max[fragment]));
    running_sum[fragment] *= correction;
    REPEAT(i, FRAGMENT_SUMS) accumulators[fragment * FRAGMENT_SUMS + i] *= correction.xxyy;
}

void accumulate_values(uint step) {
    uvec4 probabilities[FRAGMENTS];
    REPEAT(f, FRAGMENTS) {
        vec2 shift = shift_for(running_max[f]);
        vec4 upper = EXP_OF_SCORE(scores[step * LANE_QUERIES + 2 * f] - shift.x);
        vec4 lower = EXP_OF_SCORE(scores[step * LANE_QUERIES + 2 * f + 1] - shift.y);
        running_sum[f] += vec4(1) * mat2x4(upper, lower);
        probabilities[f] = uvec4(pack_f16(upper), pack_f16(lower)).xzyw;
    }
    REPEAT(j, HEAD_SLICES * 2) {
        uvec4 fragments = value_fragments(step * HEAD_SLICES + j / 2, j % 2);
        REPEAT(f, FRAGMENTS) {
            uint at = f * FRAGMENT_SUMS + 2 * j;
            accumulators[at] = mma(probabilities[f], fragments.xy, accumulators[at]);
            accumulators[at + 1] = mma(probabilities[f], fragments.zw, accumulators[at + 1]);
        }
    }
}

// Takes the queries through the block that begins with key `first`.
void attend(uint first) {
    UNROLL(step, KEY_STEPS, compute_scores(step));
    [[dont_flatten]] if (first < seen[LANE_QUERIES - 1].x || first + BLOCK_KEYS > seen[0].y) {
        REPEAT(i, KEY_STEPS * LANE_QUERIES) {
            scores[i] = hide_unseen(scores[i], first + lane_key(i), seen[i % LANE_QUERIES]);
        }
    }
    if (STAGED) fetch_masks(first + BLOCK_KEYS);
    UNROLL(fragment, FRAGMENTS, update_maximum(fragment));
    UNROLL(step, KEY_STEPS, accumulate_values(step));
}

// Returns whether, as far as this thread can see, the block that it has loaded would change no result. For that, every
// probability must be exactly 0, and what they multiply must be finite.
bool can_skip_block() {
    // A finite dot product is below 6e11, so with these bounds a score lies far below the maximum.
    const float HIDDEN = -1e30;
    const float MAX_SCALE = 1e15;
    [[dont_flatten]] if (decode_floats(MASK_STORAGE, masks[0]).x > HIDDEN) return false;
    bool is_hidden = abs(arguments.scale) < MAX_SCALE;
    REPEAT(f, FRAGMENTS) is_hidden = all(bvec3(is_hidden, greaterThan(running_max[f], vec2(HIDDEN / 10))));
    REPEAT(i, KEY_STEPS * LANE_QUERIES) {
        is_hidden = all(bvec2(is_hidden, all(lessThanEqual(decode_floats(MASK_STORAGE, masks[i]), vec4(HIDDEN)))));
    }
    return is_hidden && has_finite_tiles();
}

void attend_staged() {
    fetch_block(key_begin);
    fetch_masks(key_begin);
    // Every query needs the first block, which therefore sets the other entry.
    if (HAS_MASK && gl_LocalInvocationIndex == 0) needed_block[1] = key_begin;
    stage = 0;
    [[dont_unroll]] for (uint first = key_begin; first < key_end; first += BLOCK_KEYS, stage ^= 1) {
        UNROLL(i, WARP_TILES, stage_tile(i));
        if (HAS_MASK && !can_skip_block()) {
            atomicStore(needed_block[stage], first, gl_ScopeWorkgroup, gl_StorageSemanticsNone, gl_SemanticsRelaxed);
        }
        fetch_block(first + BLOCK_KEYS);
        barrier();
        if (!HAS_MASK || needed_block[stage] == first) {
            attend(first);
        } else {
            fetch_masks(first + BLOCK_KEYS);
        }
    }
}

// Adds up the softmax sums of the four lanes that share each query.
void complete_sums(uint fragment) {
    running_sum[fragment] += shuffle_xor(running_sum[fragment], 1);
    running_sum[fragment] += shuffle_xor(running_sum[fragment], 2);
}

// Returns a slice of a fragment's sums: eight adjacent elements for each of the lane's two queries.
mat4 sums_of(uint fragment, uint slice) {
    uint at = fragment * FRAGMENT_SUMS + 4 * slice;
    return transpose(mat4(accumulators[at], accumulators[at + 1], accumulators[at + 2], accumulators[at + 3]));
}

// Stores this lane's eight elements of a slice of a query's result.
void store_vector(uint query, uint slice, vec4 low, vec4 high, float softmax_sum) {
    uint value_vectors = arguments.head_vectors >> 16;
    uint vector = slice * 4 + THREAD_IN_GROUP;
    if (query >= arguments.query_count || vector >= value_vectors) return;
    float factor = normalizer_of(softmax_sum);
    uint row = (batch * arguments.query_count + query) * arguments.heads + head;
    WordQuads(arguments.result).at[row * value_vectors + vector] =
        Vector(pack_f16(saturate(F16, low * factor, 4)), pack_f16(saturate(F16, high * factor, 4)));
}

void store_slice(uint fragment, uint slice) {
    mat4 sums = sums_of(fragment, slice);
    store_vector(lane_query(2 * fragment), slice, sums[0], sums[1], running_sum[fragment].x);
    store_vector(lane_query(2 * fragment + 1), slice, sums[2], sums[3], running_sum[fragment].y);
}

// Merges the results of all splits, and stores them. The splits take a lane's vectors in turn.
void merge_splits(uint split) {
    const uint SPLIT_THREADS = SPLIT_WARPS * WARP_SIZE;
    uint thread = WARP * WARP_SIZE + LANE;
    split_softmax[thread] = vec2(running_max[0].x, running_sum[0].x);
    split_softmax[THREADS + thread] = vec2(running_max[0].y, running_sum[0].y);
    REPEAT(i, FRAGMENT_SUMS) split_sums[i * THREADS + thread] = sums_of(0, i / 4)[i % 4];
    barrier();
    [[dont_unroll]] for (uint vector = split; vector < 2 * HEAD_SLICES; vector += SPLIT_KV) {
        uint first_softmax = vector % 2 * THREADS + thread % SPLIT_THREADS;
        uint first_sums = 2 * vector * THREADS + thread % SPLIT_THREADS;
        float maximum = split_softmax[first_softmax].x;
        REPEAT(s, SPLIT_KV) maximum = max(maximum, split_softmax[first_softmax + s * SPLIT_THREADS].x);
        float softmax_sum = 0;
        vec4 low = vec4(0);
        vec4 high = vec4(0);
        REPEAT(s, SPLIT_KV) {
            vec2 softmax = split_softmax[first_softmax + s * SPLIT_THREADS];
            float correction = EXP_OF_SCORE(softmax.x - shift_for(vec2(maximum)).x);
            softmax_sum += softmax.y * correction;
            low += split_sums[first_sums + s * SPLIT_THREADS] * correction;
            high += split_sums[first_sums + s * SPLIT_THREADS + THREADS] * correction;
        }
        store_vector(lane_query(vector % 2), vector / 2, low, high, softmax_sum);
    }
}

void main() {
    locate_tile();
    uint split = SPLIT_KV > 1 ? WARP / SPLIT_WARPS : 0;
    first_lane_query = first_query + WARP % SPLIT_WARPS * 16 * FRAGMENTS + GROUP_ID;
    REPEAT(i, HEAD_SLICES * LANE_QUERIES) {
        uint query = min(lane_query(i), arguments.query_count - 1);
        queries[i] = fetch_slice(arguments.queries, row_start(arguments.query_strides, head, query), i / LANE_QUERIES);
    }
    REPEAT(i, LANE_QUERIES) seen[i] = seen_keys(lane_query(i));
    REPEAT(i, FRAGMENTS * FRAGMENT_SUMS) accumulators[i] = vec4(0);
    REPEAT(f, FRAGMENTS) {
        running_max[f] = vec2(-INFINITY);
        running_sum[f] = vec2(0);
    }

    if (STAGED) {
        attend_staged();
    } else {
        [[dont_unroll]] for (uint block = key_begin; block < key_end; block += SPLIT_KV * BLOCK_KEYS) {
            uint first = block + split * BLOCK_KEYS;
            fetch_block(first);
            fetch_masks(first);
            attend(first);
        }
    }
    UNROLL(fragment, FRAGMENTS, complete_sums(fragment));
    if (SPLIT_KV > 1) {
        merge_splits(split);
    } else {
        UNROLL(fragment, FRAGMENTS, UNROLL(slice, HEAD_SLICES, store_slice(fragment, slice)));
    }
    report_saturation();
}
