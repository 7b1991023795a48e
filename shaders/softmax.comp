#version 450
// Softmax and LogSoftmax along one axis.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/rows.glsl"

layout(constant_id = 2) const bool LOGARITHM = false;
// If set, a row that holds only -inf gives 0 instead of NaN.
layout(constant_id = 3) const bool ZERO_MASKED_ROWS = false;

// A partial result is a maximum and a sum.
vec2 combine(vec2 a, vec2 b) {
    return vec2(max(a.x, b.x), a.y + b.y);
}

void main() {
    locate_row();
    float row_max = -INFINITY;
    float sum = 0;
    FOR_EACH_QUAD(at) {
        vec4 x = load_row(1, at);
        row_max = max(row_max, max(max(x.x, x.y), max(x.z, x.w)));
    }
    row_max = reduce_row(vec2(row_max, 0)).x;
    FOR_EACH_QUAD(at) sum += sum_inside(exp(load_row(1, at) - row_max), at);
    sum = reduce_row(vec2(0, sum)).y;
    FOR_EACH_QUAD(at) {
        vec4 x = load_row(1, at) - row_max;
        store_row(at, ZERO_MASKED_ROWS && row_max == -INFINITY ? vec4(0) : LOGARITHM ? x - log(sum) : exp(x) / sum);
    }
    report_saturation();
}
