// The unit in which integer kernels load their operands: a 16-byte vector of 8-bit codes.
//
// Activations are unsigned in memory. Not every device multiplies those by signed weights, so a kernel subtracts 128.

#extension GL_EXT_integer_dot_product : require

#define Vector uvec4
const uint VECTOR_WIDTH = 16;
const uint SIGN_BITS = 0x80808080u;
// The word of `a` that decodes to zeros.
const uint ZEROS_OF_A = SIGN_BITS;

uvec4 fetch_vector(uint storage, Address base, uint index) {
    return WordQuads(base).at[index];
}

// Only the weights have the storage I32.
Vector decode_vector(uint storage, uvec4 fetched) {
    return storage == I32 ? fetched : fetched ^ SIGN_BITS;
}

#define vector_of_codes(fetched) (fetched)

// A bit mask of the first `count` codes of a vector.
uvec4 leading_mask(int count) {
    ivec4 bytes = clamp(count - ivec4(0, 4, 8, 12), 0, 4);
    return mix((uvec4(1) << 8 * (bytes & 3)) - 1, uvec4(~0u), equal(bytes, ivec4(4)));
}

Vector keep_first(Vector vector, int count) {
    return vector & leading_mask(count);
}

Vector drop_first(Vector vector, int count) {
    return vector & ~leading_mask(count);
}

int add_dot(int sum, Vector a, Vector b) {
    [[unroll]] for (uint word = 0; word < 4; word++) sum += dotPacked4x8EXT(int(a[word]), int(b[word]));
    return sum;
}
