#version 450
// One function of one to three strided operands. With `IDENTITY` it is every copy, transpose and change of storage.

#extension GL_GOOGLE_include_directive : require
#include "include/memory.glsl"
#include "include/functions.glsl"
#include "include/integers.glsl"
#include "include/strided.glsl"

layout(constant_id = 3) const uint FUNCTION = IDENTITY;
layout(constant_id = 4) const uint RESULT = AS_F32;

const uint ADD = 64, SUB = 65, MUL = 66, DIV = 67, REM = 68, MOD = 69, POW = 70, MIN = 71, MAX = 72, PRELU = 73,
           EQUAL = 74, LESS = 75, LESS_OR_EQUAL = 76, AND = 77, OR = 78, XOR = 79, SELECT = 80, CAST = 81;

const int SMALLEST = -2147483647 - 1;

// Exact: long division by `b` times falling powers of two, each of which subtracts without rounding.
float remainder(float a, float b) {
    float rest = abs(a), divisor = abs(b);
    if (!(rest < INFINITY) || !(divisor > 0)) return NAN;
    for (uint step = 0; step < 280 && rest >= divisor; step++) {
        uint shift = (floatBitsToUint(rest) - floatBitsToUint(divisor)) & 0x7f800000u;
        rest -= uintBitsToFloat(floatBitsToUint(divisor) + shift);
    }
    return a < 0 ? -rest : rest;
}

// A GPU multiplies by a reciprocal, which can leave 41 / 41 just under 1. One correction makes whole quotients exact.
float quotient(float a, float b) {
    precise float rough = a / b;
    precise float corrected = rough + fma(-rough, b, a) / b;
    return abs(corrected) < INFINITY && rough != 0 ? corrected : rough;
}

// GLSL's `pow` is undefined for a base of 0 or less.
float power(float a, float b) {
    if (b == 0 || a == 1) return 1;
    if (b == 1) return a;
    if (b == 2) return a * a;
    if (b == 3) return a * a * a;
    if (a == 0) return b > 0 ? 0 : b < 0 ? INFINITY : NAN;
    float magnitude = exp2(b * log2(abs(a)));
    if (!(a < 0)) return magnitude;
    return b != floor(b) ? NAN : fract(b * 0.5) != 0 ? -magnitude : magnitude;
}

float float_arithmetic(float a, float b) {
    switch (FUNCTION) {
        case ADD: return a + b;
        case SUB: return a - b;
        case MUL: return a * b;
        case DIV: return quotient(a, b);
        case REM: return remainder(a, b);
        case MOD: {
            float rest = remainder(a, b);
            return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
        }
        case POW: return power(a, b);
        case MIN: return a < b || is_nan(vec4(a)).x ? a : b;
        case MAX: return a > b || is_nan(vec4(a)).x ? a : b;
        default: return a < 0 ? a * b : a;
    }
}

uvec4 on_floats(vec4 a, vec4 b) {
    switch (FUNCTION) {
        case IS_NAN: return uvec4(is_nan(a));
        case EQUAL: return uvec4(equal(a, b));
        case LESS: return uvec4(lessThan(a, b));
        case LESS_OR_EQUAL: return uvec4(lessThanEqual(a, b));
        case CAST:
            if (RESULT <= AS_F16) return floatBitsToUint(a);
            if (RESULT == AS_BOOL) return uvec4(notEqual(floatBitsToUint(a) << 1, uvec4(0)));
            a = mix(a, vec4(0), is_nan(a));
            bvec4 huge = greaterThanEqual(a, vec4(2147483648.0));
            if (RESULT == AS_I64) report(greaterThanEqual(abs(a), vec4(2147483648.0)), FAULT_OVERFLOW);
            return mix(uvec4(ivec4(clamp(a, -2147483648.0, 2147483520.0))), uvec4(0x7fffffff), huge);
    }
    if (FUNCTION < ADD) {
        vec2 parameters = uintBitsToFloat(arguments.extra);
        return floatBitsToUint(apply_function(FUNCTION, a, parameters.x, parameters.y));
    }
    [[unroll]] for (uint lane = 0; lane < 4; lane++) a[lane] = float_arithmetic(a[lane], b[lane]);
    return floatBitsToUint(a);
}

// A 64-bit result that left 32 bits is a fault, never a wrong answer.
ivec4 checked(ivec4 result, bvec4 overflowed) {
    if (RESULT == AS_I64) report(overflowed, FAULT_OVERFLOW);
    return result;
}

// Through magnitudes, since `%` is undefined for negative operands.
ivec4 divide(ivec4 a, ivec4 b) {
    report(equal(b, ivec4(0)), FAULT_DIVISION);
    ivec4 magnitude = ivec4(uvec4(abs(a)) / max(uvec4(abs(b)), 1));
    bvec4 opposite = lessThan(a ^ b, ivec4(0));
    ivec4 quotient = mix(magnitude, -magnitude, opposite), rest = a - quotient * b;
    if (FUNCTION == DIV) return checked(quotient, lessThan(mix(magnitude, ivec4(0), opposite), ivec4(0)));
    return FUNCTION == REM ? rest : rest + b * (ivec4(opposite) & ivec4(notEqual(rest, ivec4(0))));
}

ivec4 on_integers(ivec4 a, ivec4 b) {
    switch (FUNCTION) {
        case ABS: return checked(abs(a), equal(a, ivec4(SMALLEST)));
        case NEG: return checked(-a, equal(a, ivec4(SMALLEST)));
        case SIGN: return sign(a);
        case NOT: return a ^ 1;
        // Of the clips only ReLU takes integers.
        case CLIP: return max(a, 0);
        case ADD: return checked(a + b, lessThan((a ^ (a + b)) & (b ^ (a + b)), ivec4(0)));
        case SUB: return checked(a - b, lessThan((a ^ b) & (a ^ (a - b)), ivec4(0)));
        case MUL: {
            ivec4 high, low;
            imulExtended(a, b, high, low);
            return checked(low, notEqual(high, low >> 31));
        }
        case DIV:
        case REM:
        case MOD: return divide(a, b);
        case MIN: return min(a, b);
        case MAX: return max(a, b);
        case EQUAL: return ivec4(equal(a, b));
        case LESS: return ivec4(lessThan(a, b));
        case LESS_OR_EQUAL: return ivec4(lessThanEqual(a, b));
        case AND: return a & b;
        case OR: return a | b;
        case XOR: return a ^ b;
        case CAST:
            return RESULT <= AS_F16 ? floatBitsToInt(vec4(a)) : RESULT == AS_BOOL ? ivec4(notEqual(a, ivec4(0))) : a;
        default: return a;
    }
}

void main() {
    if (!locate()) return;
    uvec4 inputs[4];
    [[unroll]] for (uint i = 1; i < OPERANDS; i++) inputs[i] = fetch_quad(storage_of(i), quad_of(i));
    [[unroll]] for (uint i = 1; i < OPERANDS; i++) inputs[i] = decode(storage_of(i), inputs[i]);
    uvec4 a = inputs[1], b = inputs[OPERANDS - 1], result;
    if (FUNCTION == SELECT) {
        result = mix(b, inputs[2], notEqual(a, uvec4(0)));
    } else if (storage_of(1) <= F16) {
        result = on_floats(uintBitsToFloat(a), uintBitsToFloat(b));
    } else {
        result = uvec4(on_integers(ivec4(a), ivec4(b)));
    }
    result = wrap(RESULT, result);
    if (RESULT == AS_F32) result = floatBitsToUint(saturate(storage_of(0), uintBitsToFloat(result)));
    store_words(storage_of(0), quad_of(0), result);
}
