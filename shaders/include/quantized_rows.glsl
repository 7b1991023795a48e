// Reads quantised weights, which `plan/quantized_rows.rs` lays out. An element is (code - zero point) * scale.

// The bits of a code, or 0 if the weights are floats.
layout(constant_id = 23) const uint CODE_BITS = 0;
// The codes that share a scale, or 0 if a whole row does. A vector never crosses a block.
layout(constant_id = 24) const uint CODE_BLOCK = 0;
layout(constant_id = 25) const bool HAS_ZERO_POINTS = false;

const bool QUANTIZED = CODE_BITS > 0;

// Loads a vector of `count` codes, 4 or 8, from code `first` of the row that begins at word `row_start`. Returns a word of
// codes; then the next such word, or else the first code's bit in the first; the scale; and the zero point.
uvec4 fetch_codes(Address base, uint row_start, uint row_words, uint first, uint count) {
    uint word = row_start + first / 4 * CODE_BITS / 8;
    uint block = CODE_BLOCK == 0 ? 0 : first / max(CODE_BLOCK, 1);
    uint scale_word = row_start + row_words - 1 - block * (HAS_ZERO_POINTS ? 2 : 1);
    uvec4 fetched = uvec4(Words(base).at[word], first * CODE_BITS % 32, Words(base).at[scale_word], 0);
    if (count * CODE_BITS > 32) fetched.y = Words(base).at[word + 1];
    if (HAS_ZERO_POINTS) fetched.w = Words(base).at[scale_word - 1];
    return fetched;
}

// Decodes quad number `quad` of a fetched vector. A vector of all zero bits gives zeros.
vec4 decode_codes(uvec4 fetched, uint quad) {
    int word = int(CODE_BITS == 8 && quad == 1 ? fetched.y : fetched.x);
    uint first_bit = CODE_BITS == 8 ? 0 : fetched.y + 16 * quad;
    vec4 codes;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        codes[i] = bitfieldExtract(word, int(first_bit + i * CODE_BITS), int(CODE_BITS));
    }
    return (codes - uintBitsToFloat(fetched.w)) * uintBitsToFloat(fetched.z);
}
