// Elementwise float functions, numbered as in `kernels/codes.rs`. Each stays finite wherever the true value is finite.

const uint IDENTITY = 0;
const uint ABS = 1;
const uint NEG = 2;
const uint SIGN = 3;
const uint NOT = 4;
const uint IS_NAN = 5;
const uint FLOOR = 6;
const uint CEIL = 7;
const uint ROUND = 8;
const uint SQRT = 9;
const uint RECIPROCAL = 10;
const uint EXP = 11;
const uint LOG = 12;
const uint ERF = 13;
const uint SIN = 14;
const uint COS = 15;
const uint TAN = 16;
const uint ASIN = 17;
const uint ACOS = 18;
const uint ATAN = 19;
const uint SINH = 20;
const uint COSH = 21;
const uint TANH = 22;
const uint ASINH = 23;
const uint ACOSH = 24;
const uint ATANH = 25;
const uint SIGMOID = 26;
const uint SOFTPLUS = 27;
const uint GELU = 28;
const uint GELU_TANH = 29;
const uint SILU = 30;
const uint MISH = 31;
const uint LEAKY_RELU = 32;
const uint ELU = 33;
const uint HARD_SIGMOID = 34;
const uint HARD_SWISH = 35;
const uint CLIP = 36;
const uint QUANTIZE = 37;

const float PI = 3.14159265358979;

bvec4 below(vec4 x, float bound) {
    return lessThan(x, vec4(bound));
}

// `min` and `max` may drop a NaN; comparisons do not.
vec4 at_least(vec4 x, float low) {
    return mix(x, vec4(low), below(x, low));
}

vec4 at_most(vec4 x, float high) {
    return mix(x, vec4(high), greaterThan(x, vec4(high)));
}

vec4 clip(vec4 x, float low, float high) {
    return at_most(at_least(x, low), high);
}

// A GPU multiplies by a reciprocal, which can leave 41 / 41 just under 1. One correction makes whole quotients exact.
float quotient(float a, float b) {
    precise float rough = a / b;
    precise float corrected = rough + fma(-rough, b, a) / b;
    return abs(corrected) < INFINITY && rough != 0 ? corrected : rough;
}

// Floats near this number are whole numbers, one apart. Adding it rounds, and is faster than an instruction for that.
const float ROUNDING_OFFSET = 12582912;

// Rounds to a whole number of steps of `scale`, from `lowest` to `highest`. NaN becomes the lowest.
vec4 quantize_to_steps(vec4 x, float scale, float lowest, float highest) {
    // The first clamp keeps the correction finite, which makes ties exact.
    precise float inverse = 1 / scale;
    precise vec4 rough = clamp(x * inverse, -512, 512);
    precise vec4 steps = fma(fma(-rough, vec4(scale), x), vec4(inverse), rough);
    precise vec4 rounded = (clamp(steps, lowest, highest) + ROUNDING_OFFSET) - ROUNDING_OFFSET;
    return mix(rounded, vec4(lowest), is_nan(x));
}

// Packs four whole numbers from 0 to 255.
uint pack_codes(vec4 codes) {
    precise vec4 offset = codes + ROUNDING_OFFSET;
    uvec4 bytes = floatBitsToUint(offset) << uvec4(0, 8, 16, 24);
    return bytes.x + bytes.y + bytes.z + bytes.w - floatBitsToUint(ROUNDING_OFFSET) * 0x01010101u;
}

vec4 sigmoid(vec4 x) {
    return 1.0 / (1.0 + exp(-x));
}

vec4 safe_log(vec4 x) {
    return mix(mix(log(x), vec4(-INFINITY), equal(x, vec4(0))), vec4(NAN), below(x, 0));
}

// A logarithm within one unit in the last place; the built-in `log` may be off by 2^-21 absolute. Models need this when
// they round a logarithm to find the bucket of a relative position. With x = 2^e * (1 + f) and s = f / (2 + f), log(1 +
// f) = 2 * atanh(s).
vec4 exact_log(vec4 x) {
    const float LOG_2_UPPER = 0.693359375;
    const float LOG_2_LOWER = -2.12194440e-4;
    const uint SQRT_HALF = 0x3f3504f3u;
    ivec4 exponent = ivec4(floatBitsToUint(x) - SQRT_HALF) >> 23;
    precise vec4 f = uintBitsToFloat(floatBitsToUint(x) - uvec4(exponent << 23)) - 1.0;
    vec4 s = f / (2.0 + f);
    vec4 square = s * s;
    vec4 series = square * (2.0 / 3.0 + square * (2.0 / 5.0 + square * (2.0 / 7.0 + square * (2.0 / 9.0))));
    precise vec4 small = vec4(exponent) * LOG_2_LOWER - s * (f - series);
    precise vec4 result = vec4(exponent) * LOG_2_UPPER + (f + small);
    bvec4 is_normal = lessThan(floatBitsToUint(x) - 0x00800000u, uvec4(0x7f000000u));
    return mix(safe_log(x), result, is_normal);
}

vec4 safe_sqrt(vec4 x) {
    return mix(sqrt(x), vec4(NAN), below(x, 0));
}

// These two switch to a series near 0, where the direct form cancels.
vec4 log_1p(vec4 x) {
    return mix(safe_log(1.0 + x), x * (1.0 - x * (0.5 - x * (1.0 / 3.0 - x * 0.25))), below(abs(x), 0.03));
}

vec4 exp_m1(vec4 x) {
    return mix(exp(x) - 1.0, x * (1.0 + x * (0.5 + x * (1.0 / 6.0 + x / 24.0))), below(abs(x), 0.06));
}

vec4 safe_tanh(vec4 x) {
    vec4 e = exp_m1(-2.0 * abs(x));
    return -sign(x) * e / (2.0 + e);
}

vec4 softplus(vec4 x) {
    return clip(x, 0, INFINITY) + log_1p(exp(-abs(x)));
}

// 1 - erf(|x|), within 1.5e-7: formula 7.1.26 of Abramowitz and Stegun.
vec4 erf_tail(vec4 x) {
    vec4 t = 1.0 / (1.0 + 0.3275911 * abs(x));
    vec4 series = 0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)));
    return t * series * exp(-x * x);
}

vec4 erf(vec4 x) {
    return mix(sign(x) * (1.0 - erf_tail(x)), 1.128379167 * x * (1.0 - x * x / 3.0), below(abs(x), 0.05));
}

vec4 gelu(vec4 x) {
    vec4 tail = 0.5 * erf_tail(x * 0.707106781);
    return x * mix(1.0 - tail, tail, below(x, 0));
}

// GELU for results stored as f16: within 4e-6, in half the instructions. The series is a minimax fit to the logit of
// the normal distribution, in base 2.
vec4 fast_gelu(vec4 x) {
    vec4 s = x * x;
    vec4 series = -2.30204539 + s * (-0.105226686 + s * (3.60273682e-4 + s * (8.82383024e-5 - s * 3.2289986e-6)));
    return x / (1.0 + exp2(x * series));
}

// Reduces an angle to [-pi, pi], outside which Vulkan promises no precision. Two pi is split into parts that multiply
// exactly.
vec4 reduce_angle(vec4 x) {
    vec4 turns = roundEven(x / (2.0 * PI));
    precise vec4 angle = x - turns * 6.28125 - turns * 0.0019350051879882812 - turns * 3.019916050561733e-7;
    return angle;
}

vec4 apply_function(uint function, vec4 x, float alpha, float beta) {
    switch (function) {
        case ABS: return abs(x);
        case NEG: return -x;
        case SIGN: return mix(sign(x), x, is_nan(x));
        case FLOOR: return floor(x);
        case CEIL: return ceil(x);
        case ROUND: return roundEven(x);
        case SQRT: return safe_sqrt(x);
        case RECIPROCAL: return 1.0 / x;
        case EXP: return exp(x);
        case LOG: return exact_log(x);
        case ERF: return erf(x);
        case SIN: return sin(reduce_angle(x));
        case COS: return cos(reduce_angle(x));
        case TAN: return sin(reduce_angle(x)) / cos(reduce_angle(x));
        case ASIN: return mix(atan(x, sqrt((1.0 - x) * (1.0 + x))), vec4(NAN), not(lessThanEqual(abs(x), vec4(1))));
        case ACOS: return mix(atan(sqrt((1.0 - x) * (1.0 + x)), x), vec4(NAN), not(lessThanEqual(abs(x), vec4(1))));
        case ATAN: return mix(atan(x), x, is_nan(x));
        case SINH: return 0.5 * (exp_m1(x) - exp_m1(-x));
        case COSH: return 0.5 * (exp(x) + exp(-x));
        case TANH: return safe_tanh(x);
        case ASINH: {
            vec4 near = log_1p(abs(x) + x * x / (1.0 + sqrt(1.0 + x * x)));
            return sign(x) * mix(log(abs(x)) + log(2.0), near, below(abs(x), 1e9));
        }
        case ACOSH: return mix(log(x) + log(2.0), log_1p(x - 1.0 + safe_sqrt(x - 1.0) * sqrt(x + 1.0)), below(x, 1e9));
        case ATANH: return 0.5 * (log_1p(x) - log_1p(-x));
        case SIGMOID: return sigmoid(x);
        case SOFTPLUS: return softplus(x);
        case GELU: return gelu(x);
        case GELU_TANH: return x * sigmoid(1.595769122 * x * (1.0 + 0.044715 * x * x));
        case SILU: return x * sigmoid(x);
        case MISH: return x * safe_tanh(softplus(x));
        case LEAKY_RELU: return mix(x, alpha * x, below(x, 0));
        case ELU: return mix(x, alpha * exp_m1(x), below(x, 0));
        case HARD_SIGMOID: return clip(alpha * x + beta, 0, 1);
        case HARD_SWISH: return x * clip(alpha * x + beta, 0, 1);
        case CLIP: return clip(x, alpha, beta);
        // `beta` is 256 times the steps below 0, plus those above.
        case QUANTIZE: return quantize_to_steps(x, alpha, -float(uint(beta) >> 8), float(uint(beta) & 255)) * alpha;
        default: return x;
    }
}
