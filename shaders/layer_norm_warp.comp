#version 450
// Layer and RMS norm of contiguous rows of halves. A team holds a whole row in registers.

#pragma use_vulkan_memory_model
#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/lanes.glsl"

layout(push_constant) uniform Arguments {
    uint first_group;
    uint has_bias;
    Address result, x, scale, bias;
    // The strides count chunks.
    uint rows, result_row, x_row;
    float epsilon;
} arguments;

layout(constant_id = 1) const uint ROW_CHUNKS = 96;
layout(constant_id = 2) const bool CENTER = true;

const uint OWN = CEIL_DIV(ROW_CHUNKS, LANES);

// Whether this lane has an `i`th chunk.
bool owns(uint i) {
    return ROW_CHUNKS % LANES == 0 || i * LANES + LANE < ROW_CHUNKS;
}

float mean_of_row(vec4 own) {
    float sum = (own.x + own.y) + (own.z + own.w);
    [[unroll]] for (uint flip = 1; flip < LANES; flip *= 2) sum += swap_lanes(sum, flip);
    return sum / (ROW_CHUNKS * CHUNK);
}

vec4 floats_at(Address base, uint quad) {
    return uintBitsToFloat(WordQuads(base).at[quad]);
}

void main() {
    uint row = (arguments.first_group + gl_WorkGroupID.x) * (THREADS / LANES) + TEAM;
    uint start = min(row, arguments.rows - 1) * arguments.x_row + LANE;
    Chunk chunks[OWN];
    REPEAT(i, OWN) {
        chunks[i] = Chunk(0);
        if (owns(i)) chunks[i] = WordQuads(arguments.x).at[start + i * LANES];
    }
    vec4 x[2 * OWN], scales[2 * OWN], biases[2 * OWN], sum = vec4(0);
    REPEAT(i, 2 * OWN) {
        uint quad = 2 * min(i / 2 * LANES + LANE, ROW_CHUNKS - 1) + i % 2;
        scales[i] = floats_at(arguments.scale, quad), biases[i] = vec4(0);
        if (arguments.has_bias != 0) biases[i] = floats_at(arguments.bias, quad);
    }
    REPEAT(i, 2 * OWN) {
        x[i] = widen(i % 2 == 0 ? chunks[i / 2].xy : chunks[i / 2].zw);
        sum += x[i];
    }

    float mean = CENTER ? mean_of_row(sum) : 0;
    vec4 squares = vec4(0);
    sum = vec4(0);
    REPEAT(i, 2 * OWN) {
        precise vec4 deviation = x[i] - mean;
        x[i] = deviation;
        if (owns(i / 2)) sum += deviation, squares += deviation * deviation;
    }
    // What rounding left of the mean. In a nearly constant row it is as large as the deviations.
    float drift = CENTER ? mean_of_row(sum) : 0;
    float factor = inversesqrt(abs(mean_of_row(squares) - drift * drift) + arguments.epsilon);
    REPEAT(i, 2 * OWN) x[i] = (x[i] - drift) * factor * scales[i] + biases[i];
    REPEAT(i, OWN) {
        if (row >= arguments.rows || !owns(i)) break;
        uint index = row * arguments.result_row + i * LANES + LANE;
        vec4 low = saturate(F16, x[2 * i], 4), high = saturate(F16, x[2 * i + 1], 4);
        WordQuads(arguments.result).at[index] = Chunk(narrow(low), narrow(high));
    }
    report_saturation();
}
