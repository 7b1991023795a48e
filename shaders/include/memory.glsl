// Loads and stores of tensors through buffer device addresses, four elements (a quad) at a time.
//
// Only the kernel itself bounds these accesses. Every kernel's arguments begin with `first_workgroup`, because a launch
// is one-dimensional and may be cut into several dispatches.

#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_EXT_shader_16bit_storage : require

layout(local_size_x_id = 0) in;
const uint THREADS = gl_WorkGroupSize.x;

// These follow the order of `plan::Storage`. No function here writes BF16 or U8.
const uint F32 = 0;
const uint F16 = 1;
const uint BF16 = 2;
const uint I32 = 3;
const uint U8 = 4;
const uint I64 = 5;
// Loading an I64 element gives its lower word. Loading it as I64_UPPER gives its upper word.
const uint I64_UPPER = 6;

// The codes with which a kernel reports bad data. `describe_fault` turns them into errors.
const uint FAULT_INDEX = 1;
const uint FAULT_DIVISION = 2;
const uint FAULT_LENGTH = 3;

// Set for software drivers, whose compile time grows faster than the code. There a `REPEAT` stays a loop, because its
// count includes a zero that the compiler cannot see. On other drivers it is unrolled.
layout(constant_id = 15) const bool KEEP_LOOPS = false;
#define REPEAT(i, count) [[unroll]] for (uint i = 0; i < (count) + (KEEP_LOOPS ? gl_WorkGroupID.y : 0); i++)

#define Address uvec2
#define INFINITY uintBitsToFloat(0x7f800000u)
#define NAN uintBitsToFloat(0x7fc00000u)
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define MAX_OF(a, b) ((a) > (b) ? (a) : (b))

layout(buffer_reference, std430, buffer_reference_align = 2) buffer Halves { float16_t at[]; };
layout(buffer_reference, std430, buffer_reference_align = 8) buffer HalfQuads { f16vec4 at[]; };
layout(buffer_reference, std430, buffer_reference_align = 4) buffer Words { uint at[]; };
layout(buffer_reference, std430, buffer_reference_align = 8) buffer WordPairs { uvec2 at[]; };
layout(buffer_reference, std430, buffer_reference_align = 16) buffer WordQuads { uvec4 at[]; };

// The start of the upload region, which `vulkan/header.rs` lays out. A descriptor is needed because the push constants
// of a matmul have no room for another address.
layout(binding = 0, std430) buffer Header {
    uint has_saturated;
#ifdef COUNTERS
    layout(offset = 1024) int level_counters[1024];
#endif
} header;

#ifdef COUNTERS
#include "counters.glsl"
#endif

// Up to four evenly spaced elements. `aligned` promises a stride of 1 and an address that suits one wide access.
struct Quad {
    Address base;
    uint index;
    uint stride;
    uint count;
    bool aligned;
};

Address advance(Address base, uint bytes) {
    uint carry;
    uint low = uaddCarry(base.x, bytes, carry);
    return Address(low, base.y + carry);
}

// Tests the bits, because a compiler may assume that `isnan` is false.
bvec4 is_nan(vec4 x) {
    return greaterThan(floatBitsToUint(x) & 0x7fffffffu, uvec4(0x7f800000u));
}

bool is_float(uint storage) {
    return storage <= BF16;
}

bool has_16_bits(uint storage) {
    return storage == F16 || storage == BF16;
}

// Returns where `row` is staged in shared memory. Threads that each own four adjacent rows then read adjacent
// addresses.
uint interleave(uint row, uint rows) {
    return row % 4 * (rows / 4) + row / 4;
}

bvec4 first_components(uint count) {
    return lessThan(uvec4(0, 1, 2, 3), uvec4(count));
}

vec4 unpack_f16(uvec2 halves) {
    return vec4(unpackHalf2x16(halves.x), unpackHalf2x16(halves.y));
}

// Set where the device cannot be told to round conversions to the nearest half.
layout(constant_id = 31) const bool ROUNDS_IN_SOFTWARE = false;

// Call this before every conversion to f16. In software it returns the nearest f16 as an f32, which then converts
// exactly.
vec4 round_to_half(vec4 x) {
    if (!ROUNDS_IN_SOFTWARE) return x;
    uvec4 signs = floatBitsToUint(x) & 0x80000000u;
    uvec4 size = floatBitsToUint(x) ^ signs;
    uvec4 rounded = (size + 0xfffu + (size >> 13 & 1)) & ~0x1fffu;
    // Floats just above 0.5 are spaced as subnormal f16 values are.
    precise vec4 subnormal = (uintBitsToFloat(size) + 0.5) - 0.5;
    rounded = mix(rounded, floatBitsToUint(subnormal), lessThan(size, uvec4(0x38800000u)));
    rounded = mix(rounded, uvec4(0x7f800000u), greaterThanEqual(rounded, uvec4(0x47800000u)));
    return mix(uintBitsToFloat(rounded | signs), x, is_nan(x));
}

// Loads an element of `size` bytes from the aligned word that holds it.
uint load_bits(Address base, uint index, uint size) {
    uint byte = (base.x & 3) + index * size;
    return bitfieldExtract(Words(Address(base.x & ~3u, base.y)).at[byte / 4], int(byte % 4 * 8), int(size * 8));
}

// Loads an element as 32 bits. Every float type gives the bits of an f32.
uint load_word(uint storage, Address base, uint index) {
    if (storage == F16) return floatBitsToUint(float(Halves(base).at[index]));
    if (storage == BF16) return load_bits(base, index, 2) << 16;
    if (storage == U8) return load_bits(base, index, 1);
    if (storage >= I64) return Words(base).at[2 * index + (storage - I64)];
    return Words(base).at[index];
}

// Stores an element of any writable storage except I64.
void store_word(uint storage, Address base, uint index, uint word) {
    if (storage == F16) {
        Halves(base).at[index] = float16_t(round_to_half(vec4(uintBitsToFloat(word))).x);
    } else {
        Words(base).at[index] = word;
    }
}

// Loads quad number `index`, undecoded. A thread stalls at its first use of a loaded value, so kernels start all the
// loads that they can before they decode any.
uvec4 fetch_aligned(uint storage, Address base, uint index) {
    return has_16_bits(storage) ? uvec4(WordPairs(base).at[index], 0, 0) : WordQuads(base).at[index];
}

uvec4 decode(uint storage, uvec4 fetched) {
    if (storage == BF16) return fetched.xxyy << uvec4(16, 0, 16, 0) & 0xffff0000u;
    return storage == F16 ? floatBitsToUint(unpack_f16(fetched.xy)) : fetched;
}

vec4 decode_floats(uint storage, uvec4 fetched) {
    return uintBitsToFloat(decode(storage, fetched));
}

// Loads a quad, undecoded. Components past `count` repeat the last element, which must exist.
uvec4 fetch_quad(uint storage, Quad quad) {
    if (quad.aligned && quad.count >= 4 && storage <= I32) return fetch_aligned(storage, quad.base, quad.index / 4);
    uvec4 words;
    [[unroll]] for (uint component = 0; component < 4; component++) {
        words[component] = load_word(storage, quad.base, quad.index + min(component, quad.count - 1) * quad.stride);
    }
    if (storage == BF16) return uvec4(words.xz >> 16 | words.yw, 0, 0);
    if (storage != F16) return words;
    // Some compilers truncate in `packHalf2x16`, so it is used only here, on values that are exact in f16.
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
    for (uint component = 0; component < min(quad.count, 4); component++, words = words.yzwx) {
        store_word(storage, quad.base, quad.index + component * quad.stride, words.x);
    }
}

vec4 load_floats(uint storage, Quad quad) {
    return decode_floats(storage, fetch_quad(storage, quad));
}

// Set where the user asked for f16.
layout(constant_id = 30) const bool SATURATES = false;

// The largest magnitude that this thread has stored as f16. A branch at each store would slow matmuls down by a tenth.
float largest_stored = 0;

// Keeps finite values finite in f16, so that a mask of -3.4e38 does not become -inf and then NaN. Only the first
// `count` components matter. A kernel that calls this must end with `report_saturation`.
vec4 saturate(uint storage, vec4 x, uint count) {
    if (storage != F16 || !SATURATES) return x;
    vec4 size = mix(vec4(0), abs(x), first_components(count));
    largest_stored = max(largest_stored, max(max(size.x, size.y), max(size.z, size.w)));
    // The added multiple of `x` is too small to change an f16 value, unless `x` is infinite or NaN.
    const float SMALLEST_NORMAL = 1.17549435e-38;
    precise vec4 saturated = fma(x, vec4(SMALLEST_NORMAL), clamp(x, -65504.0, 65504.0));
    return saturated;
}

// Sets the saturation flag if this thread has clamped a value. A thread that has also stored an infinity reports
// nothing.
void report_saturation() {
    if (!SATURATES) return;
    // Magnitudes compare as their bits do, and compilers assume nothing about integers. 65,520 is the smallest value
    // that rounds to infinity.
    uint bits = floatBitsToUint(largest_stored);
    [[dont_flatten]] if (bits >= floatBitsToUint(65520.0) && bits < floatBitsToUint(INFINITY)) {
        // A loop keeps this a real branch. With a plain store, every dispatch takes 0.1 µs longer on NVIDIA's driver.
        // Every writer sets the same bit, so the scope does not matter.
        [[dont_unroll]] while (atomicOr(header.has_saturated, 1, gl_ScopeWorkgroup, gl_StorageSemanticsNone,
                                        gl_SemanticsRelaxed) == 0) {}
    }
}

void store_floats(uint storage, Quad quad, vec4 x) {
    store_words(storage, quad, floatBitsToUint(saturate(storage, x, quad.count)));
}
