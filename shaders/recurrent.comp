#version 450
// Time steps of an RNN, a GRU or an LSTM. One pass multiplies the hidden state by its weights and applies the cell.
//
// A workgroup takes `units` hidden units of one sequence, and several threads share each unit's dot product. A
// workgroup that has all the units runs several passes in a row. After a pass, a unit's state is four numbers:
//
//     x   the hidden state, which the next pass multiplies
//     y   an LSTM's cell state; between the two passes of a GRU's step, the old hidden state
//     z   between the two passes of a GRU's step, the update gate
//     w   the output, which is 0 past the sequence's length

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/functions.glsl"
#include "include/integers.glsl"

// A GRU that resets its state before the matmul takes two passes for each time step.
const uint RNN = 0;
const uint GRU = 1;
const uint TWO_PASS_GRU = 2;
const uint LSTM = 3;
layout(constant_id = 1) const uint STORAGE = F32;
layout(constant_id = 2) const uint CELL = LSTM;
layout(constant_id = 3) const uint MAX_HIDDEN = 128;
layout(constant_id = 4) const uint FIRST_FUNCTION = SIGMOID;
layout(constant_id = 5) const uint SECOND_FUNCTION = TANH;
layout(constant_id = 6) const uint THIRD_FUNCTION = TANH;
// The weights are quantised, as `CodeOrder::ByUnit` describes.
layout(constant_id = 7) const bool HAS_CODES = false;
const uint GATES = CELL == RNN ? 1 : CELL == LSTM ? 4 : 3;

const uint BACKWARDS = 1;
const uint HAS_BIAS = 2;
const uint HAS_LENGTHS = 4;
const uint HAS_PEEPHOLES = 8;
const uint LONG_LENGTHS = 16;

layout(push_constant) uniform Arguments {
    uint first_workgroup;
    // The flags above. From bit 8 on, the number of units per workgroup, which is a power of two.
    uint flags;
    Address result;
    Address previous_state;
    Address input_gates;
    Address weights;
    Address bias;
    Address lengths;
    Address peepholes;
    Address faults;
    vec2 parameters[3];
    float clip;
    uint hidden;
    uint batch;
    uint steps;
    uint first_pass;
    uint passes;
    uint input_stride;
    uint length_stride;
} arguments;

shared float hidden_state[MAX_HIDDEN];
shared vec4 partials[THREADS];

bool has(uint flag) {
    return (arguments.flags & flag) != 0;
}

// Loads one unit's value for each of `count` gates, which lie `hidden` elements apart.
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
    vec4 activated = activate(FIRST_FUNCTION, 0, gates);
    float cell = activated.z * state.y + activated.x * activate(SECOND_FUNCTION, 1, gates).w;
    if (has(HAS_PEEPHOLES)) activated = activate(FIRST_FUNCTION, 0, gates + peepholes * cell);
    vec2 parameters = arguments.parameters[2];
    float h = activated.y * apply_function(THIRD_FUNCTION, vec4(cell), parameters.x, parameters.y).x;
    return vec4(h, cell, 0, h);
}

// The gates are update, reset and candidate.
vec4 gru(vec4 state, vec4 input_gates, vec4 state_gates, bool is_first_half) {
    vec4 activated = activate(FIRST_FUNCTION, 0, input_gates + state_gates);
    if (CELL == TWO_PASS_GRU && is_first_half) return vec4(activated.y * state.x, state.x, activated.x, 0);
    float update = CELL == GRU ? activated.x : state.z;
    float old = CELL == GRU ? state.x : state.y;
    float candidate = activate(SECOND_FUNCTION, 1, input_gates + (CELL == GRU ? activated.y : 1) * state_gates).z;
    float h = (1 - update) * candidate + update * old;
    return vec4(h, 0, 0, h);
}

vec4 apply_cell(vec4 state, vec4 input_gates, vec4 state_gates, vec4 peepholes, uint pass) {
    if (CELL == LSTM) return lstm(state, input_gates + state_gates, peepholes);
    if (CELL == RNN) return activate(FIRST_FUNCTION, 0, input_gates + state_gates).xxxx;
    return gru(state, input_gates, state_gates, pass % 2 == 0);
}

// Computes this thread's share of one unit's dot products. Loads start four at a time, so that their latencies overlap.
vec4 partial_matvec(uint unit, uint thread_in_unit, uint unit_threads) {
    uint hidden = arguments.hidden;
    vec4 scales = vec4(1);
    vec4 zeros = vec4(0);
    if (HAS_CODES) {
        scales = uintBitsToFloat(WordQuads(arguments.weights).at[hidden * hidden / 4 + unit]);
        zeros = uintBitsToFloat(WordQuads(arguments.weights).at[hidden * hidden / 4 + hidden + unit]);
    }
    vec4 sum = vec4(0);
    for (uint first = thread_in_unit; first < hidden; first += 4 * unit_threads) {
        uvec4 weights[4];
        [[unroll]] for (uint i = 0; i < 4; i++) {
            uint index = min(first + i * unit_threads, hidden - 1) * hidden + unit;
            if (HAS_CODES) {
                weights[i] = uvec4(Words(arguments.weights).at[index]);
            } else {
                weights[i] = fetch_aligned(STORAGE, arguments.weights, index);
            }
        }
        [[unroll]] for (uint i = 0; i < 4; i++) {
            if (first + i * unit_threads >= hidden) continue;
            ivec4 codes = ivec4(weights[i] << uvec4(24, 16, 8, 0)) >> 24;
            vec4 gates = HAS_CODES ? codes - zeros : decode_floats(STORAGE, weights[i]);
            sum += hidden_state[first + i * unit_threads] * gates;
        }
    }
    return sum * scales;
}

void main() {
    uint thread = gl_LocalInvocationIndex;
    uint hidden = arguments.hidden;
    uint units = arguments.flags >> 8;
    uint workgroup = arguments.first_workgroup + gl_WorkGroupID.x;
    uint workgroups_per_sequence = CEIL_DIV(hidden, units);
    uint sequence = workgroup / workgroups_per_sequence;
    uint unit = workgroup % workgroups_per_sequence * units + thread % units;
    uint thread_in_unit = thread / units;
    uint unit_threads = THREADS / units;
    bool owns_unit = thread_in_unit == 0 && unit < hidden;
    unit = min(unit, hidden - 1);

    for (uint k = thread; k < hidden; k += THREADS) {
        hidden_state[k] = uintBitsToFloat(Words(arguments.previous_state).at[4 * (sequence * hidden + k)]);
    }
    vec4 state = uintBitsToFloat(WordQuads(arguments.previous_state).at[sequence * hidden + unit]);
    vec4 input_bias = vec4(0);
    vec4 state_bias = vec4(0);
    vec4 peepholes = vec4(0);
    if (has(HAS_BIAS)) {
        input_bias = load_gates(F32, arguments.bias, unit, GATES);
        state_bias = load_gates(F32, arguments.bias, GATES * hidden + unit, GATES);
    }
    if (has(HAS_PEEPHOLES)) peepholes = load_gates(F32, arguments.peepholes, unit, 3);
    Long length = Long(arguments.steps, 0);
    if (has(HAS_LENGTHS)) {
        length = load_long(has(LONG_LENGTHS) ? I64 : I32, arguments.lengths, sequence * arguments.length_stride);
    }
    uint sequence_steps = length.x;
    if (length.y != 0 || sequence_steps > arguments.steps) Words(arguments.faults).at[0] = FAULT_LENGTH;
    // A sequence with no steps ends in a state of zeros.
    if (sequence_steps == 0) state = vec4(0);

    for (uint local_pass = 0; local_pass < arguments.passes; local_pass++) {
        uint pass = arguments.first_pass + local_pass;
        uint steps_taken = CELL == TWO_PASS_GRU ? pass / 2 : pass;
        uint time = has(BACKWARDS) ? arguments.steps - 1 - steps_taken : steps_taken;
        uint start = (time * arguments.batch + sequence) * arguments.input_stride;
        vec4 input_gates = load_gates(STORAGE, arguments.input_gates, start + unit, GATES) + input_bias;
        barrier();
        partials[thread] = partial_matvec(unit, thread_in_unit, unit_threads);
        barrier();
        if (owns_unit) {
            vec4 state_gates = state_bias;
            for (uint other = 0; other < unit_threads; other++) state_gates += partials[thread + other * units];
            state = time < sequence_steps ? apply_cell(state, input_gates, state_gates, peepholes,
                                                       pass) : vec4(state.xyz, 0);
            hidden_state[unit] = state.x;
            uint entry = has(BACKWARDS) ? arguments.passes - 1 - local_pass : local_pass;
            WordQuads(arguments.result).at[(entry * arguments.batch + sequence) * hidden + unit] =
                floatBitsToUint(state);
        }
    }
}
