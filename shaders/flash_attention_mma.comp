#version 450
// Attention in registers. A team takes sixteen queries through its share of the keys. A lane has two of those queries,
// and the scores of four adjacent keys in each sixteen, which is just what it must hold of them as a left operand.

#pragma use_vulkan_memory_model
#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/lanes.glsl"
#include "include/attention.glsl"

// A span is 32 of the depth, and a step sixteen of the `KEYS` that one team takes at a time.
const uint TEAMS = ROWS / 16, SPLITS = THREADS / LANES / TEAMS, SPANS = DEPTH / 32, STEPS = KEYS / 16;

const uint MERGING = SPLITS > 1 ? THREADS : 1;
shared vec4 split_results[MERGING * SPANS * 4], split_sums[MERGING];

// Each pair is for the upper query and the lower.
uvec2 own_queries;
vec2 peak, total;
uvec4 queries[SPANS * 2], keys[STEPS * 2 * SPANS], masks[STEPS * 2];
uvec2 values[STEPS * 4 * SPANS];
vec4 scores[STEPS * 2], results[SPANS * 4];

uvec4 fetch_span(Address base, uint start, uint span) {
    uvec4 chunk = uvec4(0);
    if (span * 4 + MEMBER < (arguments.depths & 0xffff)) chunk = WordQuads(base).at[start + span * 4 + MEMBER];
    return chunk;
}

void fetch_block(uint first) {
    REPEAT(j, STEPS * 2) {
        uint key = min(first + j / 2 * 16 + CREW / 2 * 4 + j % 2 * 2 + CREW % 2, arguments.key_count - 1);
        REPEAT(s, SPANS) keys[j * SPANS + s] = fetch_span(arguments.keys, row_start(arguments.key_strides, key), s);
    }
    // Of the values a lane has its four keys, and four adjacent depths of each span.
    REPEAT(j, STEPS * 4) {
        uint key = first + j / 4 * 16 + MEMBER * 4 + j % 4, start = 2 * row_start(arguments.value_strides, key) + CREW;
        REPEAT(s, SPANS) {
            bool exists = key < arguments.key_count && s * 4 + CREW / 2 < arguments.depths >> 16;
            values[j * SPANS + s] = uvec2(0);
            if (exists) values[j * SPANS + s] = WordPairs(arguments.values).at[start + s * 8];
        }
    }
    REPEAT(i, STEPS * 2) masks[i] = uvec4(0);
    if ((arguments.flags & HAS_MASK) == 0) return;
    REPEAT(i, STEPS * 2) masks[i] = fetch_mask(own_queries[i % 2], first + i / 2 * 16 + MEMBER * 4);
}

void score(uint step, uint key) {
    vec4 products[2] = vec4[](vec4(0), vec4(0));
    REPEAT(s, SPANS) {
        uvec4 upper = queries[2 * s], lower = queries[2 * s + 1];
        REPEAT(j, 2) {
            uvec4 chunk = keys[(2 * step + j) * SPANS + s];
            products[j] = multiply_add(uvec4(upper.xy, lower.xy).xzyw, chunk.xy, products[j]);
            products[j] = multiply_add(uvec4(upper.zw, lower.zw).xzyw, chunk.zw, products[j]);
        }
    }
    [[unroll]] for (uint i = 0; i < 2; i++) {
        vec4 own = i == 0 ? vec4(products[0].xy, products[1].xy) : vec4(products[0].zw, products[1].zw);
        own = scores_of(own, decode_floats(MASK_STORAGE, masks[2 * step + i]), key);
        peak[i] = max(peak[i], max(max(own.x, own.y), max(own.z, own.w)));
        scores[2 * step + i] = own;
    }
}

// What scores are lowered by before `exp`.
vec2 shift() {
    return mix(peak, vec2(0), equal(peak, vec2(-INFINITY)));
}

void add_values(uint step) {
    vec4 upper = exp(scores[2 * step] - shift().x), lower = exp(scores[2 * step + 1] - shift().y);
    total += vec4(1) * mat2x4(upper, lower);
    uvec4 weights = uvec4(narrow(upper), narrow(lower)).xzyw;
    REPEAT(j, SPANS * 2) {
        // A word of the values is two depths of one key, and a word of a right operand two keys at one depth.
        uint at = 4 * step * SPANS + j / 2;
        uvec2 even = uvec2(values[at][j % 2], values[at + 2 * SPANS][j % 2]);
        uvec2 odd = uvec2(values[at + SPANS][j % 2], values[at + 3 * SPANS][j % 2]);
        results[2 * j] = multiply_add(weights, (even & 0xffffu) | odd << 16, results[2 * j]);
        results[2 * j + 1] = multiply_add(weights, even >> 16 | (odd & 0xffff0000u), results[2 * j + 1]);
    }
}

// Gives each split the sums of all of them, for the spans that it stores.
void merge_splits(uint split) {
    uint thread = TEAM * LANES + LANE, first = thread % (TEAMS * LANES);
    split_sums[thread] = vec4(peak, total);
    REPEAT(i, SPANS * 4) split_results[i * THREADS + thread] = results[i];
    barrier();
    REPEAT(s, SPLITS) peak = max(peak, split_sums[first + s * TEAMS * LANES].xy);
    total = vec2(0);
    REPEAT(i, SPANS * 4) results[i] = vec4(0);
    REPEAT(s, SPLITS) {
        uint other = first + s * TEAMS * LANES;
        vec2 correction = exp(split_sums[other].xy - shift());
        total += split_sums[other].zw * correction;
        REPEAT(i, SPANS * 4) {
            if (i / 4 % SPLITS == split) results[i] += split_results[i * THREADS + other] * correction.xxyy;
        }
    }
}

void main() {
    locate_tile();
    uint split = TEAM / TEAMS, value_chunks = arguments.depths >> 16;
    own_queries = first_query + TEAM % TEAMS * 16 + CREW + uvec2(0, 8);
    REPEAT(i, SPANS * 2) {
        uint start = row_start(arguments.query_strides, min(own_queries[i % 2], arguments.query_count - 1));
        queries[i] = fetch_span(arguments.queries, start, i / 2);
    }
    REPEAT(i, SPANS * 4) results[i] = vec4(0);
    peak = vec2(-INFINITY), total = vec2(0);

    [[dont_unroll]] for (uint block = 0; block < arguments.key_count; block += SPLITS * KEYS) {
        uint first = block + split * KEYS;
        fetch_block(first);
        vec2 old_peak = peak;
        REPEAT(step, STEPS) score(step, first + step * 16 + MEMBER * 4);
        peak = max(peak, swap_lanes(peak, 1));
        peak = max(peak, swap_lanes(peak, 2));
        vec2 correction = exp(old_peak - shift());
        total *= correction;
        REPEAT(i, SPANS * 4) results[i] *= correction.xxyy;
        REPEAT(step, STEPS) add_values(step);
    }
    total += swap_lanes(total, 1);
    total += swap_lanes(total, 2);
    if (SPLITS > 1) merge_splits(split);

    REPEAT(s, SPANS) {
        if (s % SPLITS != split || s * 4 + MEMBER >= value_chunks) continue;
        mat4 own = transpose(mat4(results[4 * s], results[4 * s + 1], results[4 * s + 2], results[4 * s + 3]));
        [[unroll]] for (uint i = 0; i < 2; i++) {
            if (own_queries[i] >= arguments.query_count) break;
            float factor = normalizer_of(total[i]);
            uint line = (batch * arguments.query_count + own_queries[i]) * arguments.heads + head;
            vec4 low = saturate(F16, own[2 * i] * factor, 4), high = saturate(F16, own[2 * i + 1] * factor, 4);
            WordQuads(arguments.result).at[line * value_chunks + s * 4 + MEMBER] = Chunk(narrow(low), narrow(high));
        }
    }
    report_saturation();
}
