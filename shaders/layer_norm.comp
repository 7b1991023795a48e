#version 450
// Layer, instance and RMS norm. Operands 2 and 3 are the scale and the bias.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/rows.glsl"

layout(constant_id = 2) const bool CENTER = true;

vec2 combine(vec2 a, vec2 b) {
    return a + b;
}

// A lane's first four elements of the input, the scale and the bias, which are often all that it has.
uvec4 firsts[4];

vec4 operand_at(uint operand, uint at) {
    return at == lane * 4 ? decode_floats(storage_of(operand), firsts[operand]) : load_row(operand, at);
}

void main() {
    locate();
    [[unroll]] for (uint operand = 1; operand < 4; operand++) {
        firsts[operand] = uvec4(0);
        if (has_operand(operand) && lane * 4 < row_length) {
            firsts[operand] = fetch_quad(storage_of(operand), quad_of(operand, lane * 4));
        }
    }
    // The variance takes a pass of its own: from raw squares it would cancel wherever the mean is large.
    float mean = 0;
    if (CENTER) {
        FOR_EACH_QUAD(at) mean += sum_inside(operand_at(1, at), at);
        mean = combine_lanes(vec2(mean, 0)).x / arguments.row_size;
    }
    vec2 moments = vec2(0);
    FOR_EACH_QUAD(at) {
        vec4 deviation = operand_at(1, at) - mean;
        moments += vec2(sum_inside(deviation, at), sum_inside(deviation * deviation, at));
    }
    moments = combine_lanes(moments) / arguments.row_size;
    // What rounding left of the mean. In a nearly constant row it is as large as the deviations.
    float drift = CENTER ? moments.x : 0;
    float factor = inversesqrt(abs(moments.y - drift * drift) + arguments.epsilon);
    FOR_EACH_QUAD(at) {
        vec4 scale = has_operand(2) ? operand_at(2, at) : vec4(1), bias = has_operand(3) ? operand_at(3, at) : vec4(0);
        precise vec4 deviation = (operand_at(1, at) - mean) - drift;
        store_row(at, deviation * factor * scale + bias);
    }
    report_saturation();
}
