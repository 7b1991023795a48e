#version 450
// Passes of an RNN, a GRU or an LSTM: each multiplies the state by its weights and applies the cell.
//
// A workgroup takes `units` hidden units of one sequence, and its threads share the depth of each. If those are all the
// units, it takes several passes in a row. After a pass a unit holds four numbers:
//   x  what the next product multiplies       y  an LSTM's cell state; halfway through a GRU's step, its state
//   z  halfway through a GRU's step, its update gate       w  the output, which is 0 past the sequence's length

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/functions.glsl"
#include "include/integers.glsl"

// A GRU that resets its state before the product takes two passes for a step.
const uint RNN = 0, GRU = 1, TWO_PASS_GRU = 2, LSTM = 3;
layout(constant_id = 1) const uint STORAGE = F32;
layout(constant_id = 2) const uint CELL = LSTM;
layout(constant_id = 3) const uint WIDEST = 128;
layout(constant_id = 4) const uint FIRST_FUNCTION = SIGMOID;
layout(constant_id = 5) const uint SECOND_FUNCTION = TANH;
layout(constant_id = 6) const uint THIRD_FUNCTION = TANH;
const uint GATES = CELL == RNN ? 1 : CELL == LSTM ? 4 : 3;

const uint BACKWARDS = 1, HAS_BIAS = 2, HAS_LENGTHS = 4, HAS_PEEPHOLES = 8, LONG_LENGTHS = 16;

layout(push_constant) uniform Arguments {
    uint first_group;
    // The bits above, and from bit 8 on the units of a workgroup: a power of two.
    uint flags;
    Address result, before, of_input, weights, bias, lengths, peepholes, faults;
    vec2 parameters[3];
    float clip;
    uint hidden, batch, steps, first_pass, passes;
    uint input_stride, length_stride;
} arguments;

shared float factors[WIDEST];
shared vec4 partials[THREADS];

bool has(uint flag) {
    return (arguments.flags & flag) != 0;
}

// One number for each of `count` gates, which lie a layer's width apart.
vec4 load_gates(uint storage, Address base, uint index, uint count) {
    return load_floats(storage, Quad(base, index, arguments.hidden, count, false));
}

vec4 activate(uint function, uint which, vec4 x) {
    vec2 parameters = arguments.parameters[which];
    return apply_function(function, clip(x, -arguments.clip, arguments.clip), parameters.x, parameters.y);
}

// The gates are input, output, forget and cell. The cell state is not clipped on its way out.
vec4 lstm(vec4 state, vec4 gates, vec4 peepholes) {
    if (has(HAS_PEEPHOLES)) gates.xz += peepholes.xz * state.y;
    vec4 opened = activate(FIRST_FUNCTION, 0, gates);
    float cell = opened.z * state.y + opened.x * activate(SECOND_FUNCTION, 1, gates).w;
    if (has(HAS_PEEPHOLES)) opened = activate(FIRST_FUNCTION, 0, gates + peepholes * cell);
    vec2 parameters = arguments.parameters[2];
    float h = opened.y * apply_function(THIRD_FUNCTION, vec4(cell), parameters.x, parameters.y).x;
    return vec4(h, cell, 0, h);
}

// The gates are update, reset and candidate.
vec4 gru(vec4 state, vec4 of_input, vec4 of_state, bool is_first_half) {
    vec4 opened = activate(FIRST_FUNCTION, 0, of_input + of_state);
    if (CELL == TWO_PASS_GRU && is_first_half) return vec4(opened.y * state.x, state.x, opened.x, 0);
    float update = CELL == GRU ? opened.x : state.z, old = CELL == GRU ? state.x : state.y;
    float candidate = activate(SECOND_FUNCTION, 1, of_input + (CELL == GRU ? opened.y : 1) * of_state).z;
    float h = (1 - update) * candidate + update * old;
    return vec4(h, 0, 0, h);
}

vec4 advance(vec4 state, vec4 of_input, vec4 of_state, vec4 peepholes, uint pass) {
    if (CELL == LSTM) return lstm(state, of_input + of_state, peepholes);
    if (CELL == RNN) return activate(FIRST_FUNCTION, 0, of_input + of_state).xxxx;
    return gru(state, of_input, of_state, pass % 2 == 0);
}

// This thread's share of its unit's product. Loads start in fours, so that their waits overlap.
vec4 multiply(uint unit, uint lane, uint lanes) {
    uint hidden = arguments.hidden;
    vec4 sum = vec4(0);
    for (uint first = lane; first < hidden; first += 4 * lanes) {
        uvec4 weights[4];
        [[unroll]] for (uint i = 0; i < 4; i++) {
            weights[i] = fetch_aligned(STORAGE, arguments.weights, min(first + i * lanes, hidden - 1) * hidden + unit);
        }
        [[unroll]] for (uint i = 0; i < 4; i++) {
            if (first + i * lanes < hidden) sum += factors[first + i * lanes] * decode_floats(STORAGE, weights[i]);
        }
    }
    return sum;
}

void main() {
    uint thread = gl_LocalInvocationIndex, hidden = arguments.hidden, units = arguments.flags >> 8;
    uint group = arguments.first_group + gl_WorkGroupID.x, parts = CEIL_DIV(hidden, units);
    uint row = group / parts, unit = group % parts * units + thread % units;
    uint lane = thread / units, lanes = THREADS / units;
    bool owns_unit = lane == 0 && unit < hidden;
    unit = min(unit, hidden - 1);

    for (uint k = thread; k < hidden; k += THREADS) {
        factors[k] = uintBitsToFloat(Words(arguments.before).at[4 * (row * hidden + k)]);
    }
    vec4 state = uintBitsToFloat(WordQuads(arguments.before).at[row * hidden + unit]);
    vec4 input_bias = vec4(0), state_bias = vec4(0), peepholes = vec4(0);
    if (has(HAS_BIAS)) {
        input_bias = load_gates(F32, arguments.bias, unit, GATES);
        state_bias = load_gates(F32, arguments.bias, GATES * hidden + unit, GATES);
    }
    if (has(HAS_PEEPHOLES)) peepholes = load_gates(F32, arguments.peepholes, unit, 3);
    Long length = Long(arguments.steps, 0);
    if (has(HAS_LENGTHS)) {
        length = load_long(has(LONG_LENGTHS) ? I64 : I32, arguments.lengths, row * arguments.length_stride);
    }
    uint own_steps = length.x;
    if (length.y != 0 || own_steps > arguments.steps) Words(arguments.faults).at[0] = FAULT_LENGTH;
    // A sequence with no steps ends in a state of zeros.
    if (own_steps == 0) state = vec4(0);

    for (uint turn = 0; turn < arguments.passes; turn++) {
        uint pass = arguments.first_pass + turn, taken = CELL == TWO_PASS_GRU ? pass / 2 : pass;
        uint time = has(BACKWARDS) ? arguments.steps - 1 - taken : taken;
        uint start = (time * arguments.batch + row) * arguments.input_stride;
        vec4 of_input = load_gates(STORAGE, arguments.of_input, start + unit, GATES) + input_bias;
        barrier();
        partials[thread] = multiply(unit, lane, lanes);
        barrier();
        if (owns_unit) {
            vec4 of_state = state_bias;
            for (uint other = 0; other < lanes; other++) of_state += partials[thread + other * units];
            state = time < own_steps ? advance(state, of_input, of_state, peepholes, pass) : vec4(state.xyz, 0);
            factors[unit] = state.x;
            uint entry = has(BACKWARDS) ? arguments.passes - 1 - turn : turn;
            WordQuads(arguments.result).at[(entry * arguments.batch + row) * hidden + unit] = floatBitsToUint(state);
        }
    }
}
