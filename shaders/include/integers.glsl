// The type that the graph gives a result, numbered as in `kernels/codes.rs`. All integer types are held in 32 bits.

const uint AS_F32 = 0, AS_F16 = 1, AS_I64 = 2, AS_I32 = 3, AS_I8 = 4, AS_U8 = 5, AS_BOOL = 6;

// Arithmetic in the narrow types wraps.
uvec4 wrap(uint type, uvec4 words) {
    return type == AS_I8 ? uvec4(bitfieldExtract(ivec4(words), 0, 8)) : type == AS_U8 ? words & 0xff : words;
}
