// Integer arithmetic in 64 bits, on pairs of words, because many GPUs have no 64-bit type. For a narrower result, the
// compiler drops the work on the upper word.

// The type that the graph gives a result, numbered as in `kernels/codes.rs`.
const uint AS_F32 = 0;
const uint AS_F16 = 1;
const uint AS_I64 = 2;
const uint AS_I32 = 3;
const uint AS_I8 = 4;
const uint AS_U8 = 5;
const uint AS_BOOL = 6;

// A 64-bit integer in two's complement: the lower word, and then the upper.
#define Long uvec2

Long to_long(int x) {
    return Long(x, x >> 31);
}

bool fits_a_word(Long x) {
    return x == to_long(int(x.x));
}

bool is_negative(Long x) {
    return int(x.y) < 0;
}

bool less_unsigned(Long a, Long b) {
    return a.y == b.y ? a.x < b.x : a.y < b.y;
}

bool less(Long a, Long b) {
    return a.y == b.y ? a.x < b.x : int(a.y) < int(b.y);
}

Long add(Long a, Long b) {
    uint carry;
    uint low = uaddCarry(a.x, b.x, carry);
    return Long(low, a.y + b.y + carry);
}

Long subtract(Long a, Long b) {
    uint borrow;
    uint low = usubBorrow(a.x, b.x, borrow);
    return Long(low, a.y - b.y - borrow);
}

Long negate_if(bool condition, Long x) {
    return condition ? subtract(Long(0), x) : x;
}

Long magnitude(Long x) {
    return negate_if(is_negative(x), x);
}

Long multiply(Long a, Long b) {
    uint high;
    uint low;
    umulExtended(a.x, b.x, high, low);
    return Long(low, high + a.x * b.y + a.y * b.x);
}

// Truncates towards zero, so `rest` has the sign of `a`. With a `b` of 0 the result means nothing.
Long divide(Long a, Long b, out Long rest) {
    Long quotient = magnitude(a);
    Long divisor = magnitude(b);
    rest = Long(0);
    if (quotient.y == 0 && divisor.y == 0) {
        rest.x = quotient.x % max(divisor.x, 1);
        quotient.x /= max(divisor.x, 1);
    } else {
        // Long division: the dividend leaves at the top as the quotient enters at the bottom.
        [[dont_unroll]] for (uint bit = 0; bit < 64; bit++) {
            rest = rest << 1 | Long(quotient.y, rest.x) >> 31;
            quotient = quotient << 1 | Long(0, quotient.x >> 31);
            if (less_unsigned(rest, divisor)) continue;
            rest = subtract(rest, divisor);
            quotient.x |= 1;
        }
    }
    rest = negate_if(is_negative(a), rest);
    return negate_if(is_negative(a ^ b), quotient);
}

// Converts to the nearest float.
float to_float(Long x) {
    if (fits_a_word(x)) return float(int(x.x));
    Long size = magnitude(x);
    int shift = findMSB(size.y) + 1;
    uint top = size.x;
    if (shift > 0) {
        // The lowest bit is a sticky bit for everything shifted out, so that only an exact tie rounds as one.
        top = size.y << (32 - shift) | size.x >> (shift - 1) >> 1 | uint(size.x << (32 - shift) != 0);
    }
    return ldexp(is_negative(x) ? -float(top) : float(top), shift);
}

// Truncates towards zero, and clamps to the range of I64 if `is_long`, or else of I32. NaN gives 0.
Long from_float(float x, bool is_long) {
    const float WORD = 4294967296.0;
    if (is_nan(vec4(x)).x) return Long(0);
    Long largest = is_long ? Long(0xffffffffu, 0x7fffffffu) : Long(0x7fffffffu, 0);
    if (abs(x) >= (is_long ? WORD : 1) * WORD / 2) return x < 0 ? ~largest : largest;
    precise float high = floor(abs(x) * (1 / WORD));
    precise float low = abs(x) - high * WORD;
    return negate_if(x < 0, Long(low, high));
}

// Arithmetic in the narrow types wraps.
Long wrap(uint type, Long x) {
    if (type == AS_I64) return x;
    return to_long(type == AS_I8 ? bitfieldExtract(int(x.x), 0, 8) : int(type == AS_U8 ? x.x & 0xff : x.x));
}

// Loads an element of any storage. The bits of a float are returned in the lower word.
Long load_long(uint storage, Address base, uint index) {
    return storage == I64 ? WordPairs(base).at[index] : to_long(int(load_word(storage, base, index)));
}

void store_long(uint storage, Address base, uint index, Long x) {
    if (storage == I64) {
        WordPairs(base).at[index] = x;
    } else {
        store_word(storage, base, index, x.x);
    }
}

// Loads the upper words of the four elements whose lower words are `lows`.
uvec4 load_highs(uint storage, Quad quad, uvec4 lows) {
    return storage == I64 ? fetch_quad(I64_UPPER, quad) : uvec4(ivec4(lows) >> 31);
}

void store_longs(uint storage, Quad quad, uvec4 lows, uvec4 highs) {
    if (storage != I64) {
        store_words(storage, quad, lows);
        return;
    }
    [[unroll]] for (uint component = 0; component < 4; component++) {
        if (component < quad.count) {
            WordPairs(quad.base).at[quad.index + component * quad.stride] = Long(lows[component], highs[component]);
        }
    }
}
