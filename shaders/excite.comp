#version 450
// The second half of a squeeze-and-excite block. Each workgroup completes the hidden layer, computes the gates of its
// own channels, and scales its pixels by them. The operands are the result of `squeeze.comp`, the hidden layer's bias,
// the gates' weights `[channels, hidden]` and the gates' bias. Each activation has two of the parameters.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/functions.glsl"
#include "include/channel_blocks.glsl"

layout(constant_id = 2) const uint HIDDEN_ACTIVATION = IDENTITY;
layout(constant_id = 3) const uint GATE_ACTIVATION = IDENTITY;

// The threads that share the sum of one gate.
const uint GATE_THREADS = THREADS / BLOCK_CHANNELS;
// A thread starts loading this many quads of weights before it needs them, and this many partial sums at a time.
const uint EARLY_WEIGHTS = 3;
const uint PARTIAL_FETCHES = 4;

// The hidden layer has at most one quad for each thread.
shared vec4 hidden_layer[THREADS];
shared float gate_sums[THREADS];

uint hidden_quads;

// Returns the weights of this thread's gate for a quad of hidden units, undecoded.
uvec4 fetch_weights(uint hidden_quad) {
    uint channel = block * BLOCK_CHANNELS + thread / GATE_THREADS;
    if (channel >= arguments.channels || hidden_quad >= hidden_quads) return uvec4(0);
    return fetch_aligned(STORAGE, arguments.operands[2], channel * arguments.weight_stride + hidden_quad);
}

// Fills `hidden_layer`. Contains barriers.
void complete_hidden_layer() {
    vec4 bias = vec4(0);
    if (has_operand(1) && thread < hidden_quads) {
        bias = load_floats(F32, Quad(arguments.operands[1], 4 * thread, 1, arguments.width - 4 * thread, false));
    }
    // Several threads share each quad, and take the rows in turns.
    uint sharers = min(THREADS / hidden_quads, CEIL_DIV(arguments.partial_rows, PARTIAL_FETCHES));
    uint sharer = thread / hidden_quads;
    uint hidden_quad = thread % hidden_quads;
    uint rows = sharer < sharers ? arguments.partial_rows : 0;
    vec4 sums = vec4(0);
    [[dont_unroll]] for (uint first = sharer; first < rows; first += PARTIAL_FETCHES * sharers) {
        uvec4 partials[PARTIAL_FETCHES];
        REPEAT(i, PARTIAL_FETCHES) {
            uint row = first + i * sharers;
            partials[i] = uvec4(0);
            if (row < rows) partials[i] = WordQuads(arguments.operands[0]).at[row_start(PARTIALS, row) + hidden_quad];
        }
        REPEAT(i, PARTIAL_FETCHES) sums += uintBitsToFloat(partials[i]);
    }
    slot_sums[thread] = sums;
    barrier();
    if (thread < hidden_quads) {
        [[dont_unroll]] for (uint first = 1; first < sharers; first += PARTIAL_FETCHES) {
            REPEAT(i, PARTIAL_FETCHES) {
                vec4 share = slot_sums[min(first + i, sharers - 1) * hidden_quads + thread];
                sums += mix(vec4(0), share, bvec4(first + i < sharers));
            }
        }
        hidden_layer[thread] =
            apply_function(HIDDEN_ACTIVATION, sums + bias, arguments.parameters[0], arguments.parameters[1]);
    }
    barrier();
}

vec4 products(uint hidden_quad, uvec4 weights) {
    vec4 units = hidden_layer[min(hidden_quad, hidden_quads - 1)];
    return keep_first(units * decode_floats(STORAGE, weights), int(arguments.width - 4 * hidden_quad));
}

// Returns the gates of this thread's channels. Contains barriers.
vec4 compute_gates() {
    hidden_quads = CEIL_DIV(arguments.width, 4);
    uint first = thread % GATE_THREADS;
    uvec4 weights[EARLY_WEIGHTS];
    REPEAT(i, EARLY_WEIGHTS) weights[i] = fetch_weights(first + i * GATE_THREADS);
    vec4 gates = load_channels(3, 0);
    complete_hidden_layer();

    vec4 sums = vec4(0);
    REPEAT(i, EARLY_WEIGHTS) sums += products(first + i * GATE_THREADS, weights[i]);
    for (uint at = first + EARLY_WEIGHTS * GATE_THREADS; at < hidden_quads; at += GATE_THREADS) {
        sums += products(at, fetch_weights(at));
    }
    // The four channels of a lane are adjacent here, so that one load reads them.
    gate_sums[first * BLOCK_CHANNELS + thread / GATE_THREADS] = (sums.x + sums.y) + (sums.z + sums.w);
    barrier();
    REPEAT(i, GATE_THREADS) {
        uint at = i * BLOCK_CHANNELS + thread % LANES * 4;
        gates += vec4(gate_sums[at], gate_sums[at + 1], gate_sums[at + 2], gate_sums[at + 3]);
    }
    return apply_function(GATE_ACTIVATION, gates, arguments.parameters[2], arguments.parameters[3]);
}

void main() {
    locate_block();
    fetch_pixels(first_pixel + slot);
    vec4 gates = compute_gates();
    FOR_EACH_FETCH(first) {
        REPEAT(i, FETCHES) {
            uint pixel = first + i * SLOTS;
            if (pixel < end_pixel) store_channels(STORAGE, pixel, decode_floats(STORAGE, fetched[i]) * gates);
        }
        if (first + FETCHES * SLOTS >= end_pixel) break;
        fetch_pixels(first + FETCHES * SLOTS);
    }
    report_saturation();
}
