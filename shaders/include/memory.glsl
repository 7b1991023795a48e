// Reading and writing tensors through buffer addresses, four elements at a time.
//
// Nothing bounds these accesses but the kernel itself. Every kernel's arguments begin with `first_group`, because a
// launch is one-dimensional and may be cut into several dispatches.

#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_16bit_storage : require

layout(local_size_x_id = 0) in;
const uint THREADS = gl_WorkGroupSize.x;

// The order of `plan::Storage`. U8 is only ever read.
const uint F32 = 0, F16 = 1, I32 = 2, U8 = 3;

// What a kernel reports, as `describe_fault` reads it.
const uint FAULT_INDEX = 1, FAULT_DIVISION = 2, FAULT_OVERFLOW = 3, FAULT_LENGTH = 4;

// Set for software drivers, whose compile time grows faster than the code: there a `REPEAT` stays a loop, because its
// count is hidden behind a zero that the compiler cannot see. Everywhere else it is unrolled.
layout(constant_id = 15) const bool KEEP_LOOPS = false;
#define REPEAT(i, count) [[unroll]] for (uint i = 0; i < (count) + (KEEP_LOOPS ? gl_WorkGroupID.y : 0); i++)

#define Address uvec2
#define INFINITY uintBitsToFloat(0x7f800000u)
#define NAN uintBitsToFloat(0x7fc00000u)
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define LARGER(a, b) ((a) > (b) ? (a) : (b))

layout(buffer_reference, std430, buffer_reference_align = 2) buffer Halves { float16_t at[]; };
layout(buffer_reference, std430, buffer_reference_align = 8) buffer HalfQuads { f16vec4 at[]; };
layout(buffer_reference, std430, buffer_reference_align = 4) buffer Words { uint at[]; };
layout(buffer_reference, std430, buffer_reference_align = 8) buffer WordPairs { uvec2 at[]; };
layout(buffer_reference, std430, buffer_reference_align = 16) buffer WordQuads { uvec4 at[]; };

// Up to four evenly spaced elements. `aligned` promises a stride of 1 and an address that suits one wide access.
struct Quad {
    Address base;
    uint index;
    uint stride;
    uint count;
    bool aligned;
};

Address advance(Address base, uint bytes) {
    uint carry, low = uaddCarry(base.x, bytes, carry);
    return Address(low, base.y + carry);
}

// By the bits, since a compiler may assume that `isnan` is false.
bvec4 is_nan(vec4 x) {
    return greaterThan(floatBitsToUint(x) & 0x7fffffffu, uvec4(0x7f800000u));
}

bvec4 first_lanes(uint count) {
    return lessThan(uvec4(0, 1, 2, 3), uvec4(count));
}

vec4 widen(uvec2 halves) {
    return vec4(unpackHalf2x16(halves.x), unpackHalf2x16(halves.y));
}

// Set where the device cannot be told to round conversions to the nearest half.
layout(constant_id = 31) const bool ROUNDS_IN_SOFTWARE = false;

// Goes before every conversion to f16. In software it gives the nearest half as an f32, which converts exactly.
vec4 round_to_half(vec4 x) {
    if (!ROUNDS_IN_SOFTWARE) return x;
    uvec4 signs = floatBitsToUint(x) & 0x80000000u, size = floatBitsToUint(x) ^ signs;
    uvec4 rounded = (size + 0xfffu + (size >> 13 & 1)) & ~0x1fffu;
    // Floats just above one half lie as far apart as subnormal halves do.
    precise vec4 subnormal = (uintBitsToFloat(size) + 0.5) - 0.5;
    rounded = mix(rounded, floatBitsToUint(subnormal), lessThan(size, uvec4(0x38800000u)));
    rounded = mix(rounded, uvec4(0x7f800000u), greaterThanEqual(rounded, uvec4(0x47800000u)));
    return mix(uintBitsToFloat(rounded | signs), x, is_nan(x));
}

// An element as 32 bits: those of an f32 for either float type.
uint load_word(uint storage, Address base, uint index) {
    if (storage == F16) return floatBitsToUint(float(Halves(base).at[index]));
    if (storage == U8) return bitfieldExtract(Words(base).at[index / 4], int(index % 4 * 8), 8);
    return Words(base).at[index];
}

void store_word(uint storage, Address base, uint index, uint word) {
    if (storage == F16) {
        Halves(base).at[index] = float16_t(round_to_half(vec4(uintBitsToFloat(word))).x);
    } else {
        Words(base).at[index] = word;
    }
}

// The `index`th four elements, undecoded. A thread stalls where it first looks at what it loaded, so a kernel starts
// all the loads that it can before it decodes any.
uvec4 fetch_aligned(uint storage, Address base, uint index) {
    return storage == F16 ? uvec4(WordPairs(base).at[index], 0, 0) : WordQuads(base).at[index];
}

uvec4 decode(uint storage, uvec4 fetched) {
    return storage == F16 ? floatBitsToUint(widen(fetched.xy)) : fetched;
}

vec4 decode_floats(uint storage, uvec4 fetched) {
    return uintBitsToFloat(decode(storage, fetched));
}

// Lanes past `count` repeat the last element, which must exist.
uvec4 fetch_quad(uint storage, Quad quad) {
    if (quad.aligned && quad.count >= 4 && storage != U8) return fetch_aligned(storage, quad.base, quad.index / 4);
    uvec4 words;
    [[unroll]] for (uint lane = 0; lane < 4; lane++) {
        words[lane] = load_word(storage, quad.base, quad.index + min(lane, quad.count - 1) * quad.stride);
    }
    if (storage != F16) return words;
    // Some compilers truncate in `packHalf2x16`, so it is used only here, on values that are halves already.
    vec4 exact = uintBitsToFloat(words);
    return uvec4(packHalf2x16(exact.xy), packHalf2x16(exact.zw), 0, 0);
}

void store_words(uint storage, Quad quad, uvec4 words) {
    if (quad.aligned && quad.count >= 4) {
        if (storage == F16) {
            HalfQuads(quad.base).at[quad.index / 4] = f16vec4(round_to_half(uintBitsToFloat(words)));
        } else {
            WordQuads(quad.base).at[quad.index / 4] = words;
        }
        return;
    }
    for (uint lane = 0; lane < min(quad.count, 4); lane++, words = words.yzwx) {
        store_word(storage, quad.base, quad.index + lane * quad.stride, words.x);
    }
}

vec4 load_floats(uint storage, Quad quad) {
    return decode_floats(storage, fetch_quad(storage, quad));
}

// Keeps finite values finite in f16, so that a mask of -3.4e38 does not become -inf and then NaN.
vec4 saturate(uint storage, vec4 x) {
    if (storage != F16) return x;
    // What is added back is too little to change a half, unless it is infinite or NaN.
    const float SMALLEST_NORMAL = 1.17549435e-38;
    precise vec4 saturated = fma(x, vec4(SMALLEST_NORMAL), clamp(x, -65504.0, 65504.0));
    return saturated;
}

void store_floats(uint storage, Quad quad, vec4 x) {
    store_words(storage, quad, floatBitsToUint(saturate(storage, x)));
}
