// The sums of a matmul in integers, and the epilogue that scales them. `plan::IntegerGemm` describes the operands.
//
//     sum of (a - a_zero) * (b - b_zero) = sum of a * b - a_zero * sum of b - b_zero * sum of (a - a_zero)

#define Sums ivec4
#define Sum int
#define sums_of_bits ivec4

// There is one batch, so the flag and the strides of batches hold other things.
const uint SCALES_BY_ROW = 16;
const uint ROUNDS_BEFORE_RESIDUAL = 32;
const uint RESIDUAL_HAS_CODES = 64;
const uint RESULT_HAS_CODES = 128;
// With SCALES_BY_ROW, this is instead the start of the table of scales after `a`, in pairs of words.
#define INPUT_SCALE arguments.a_batch_stride
// This is 0 if the result is not quantised.
#define RESULT_SCALE uintBitsToFloat(arguments.result_batch_stride)
#define RESIDUAL_SCALE uintBitsToFloat(arguments.residual_batch_stride)
#define INPUT_ZERO bitfieldExtract(arguments.b_batch_stride, 0, 8)
#define RESIDUAL_ZERO bitfieldExtract(arguments.b_batch_stride, 8, 8)
#define RESULT_ZERO bitfieldExtract(arguments.b_batch_stride, 16, 8)
#define RESULT_HIGHEST_STEP bitfieldExtract(arguments.b_batch_stride, 24, 8)

// The sum of each row of `a`. Only weights with zero points need it.
shared int row_sums[HAS_ZERO_POINTS ? TILE_M : 1];

struct ColumnTerms {
    vec4 bias;
    vec4 scales;
    ivec4 code_sums;
    vec4 zeros;
};

// Returns the bits of the scale, and the code of 0, for a row of the tile.
uvec2 input_quantization(uint row) {
    if (!has(SCALES_BY_ROW)) return uvec2(INPUT_SCALE, INPUT_ZERO);
    row = min(first_row + row, arguments.m - 1);
    if (IMPLICIT_GEMM) {
        row = row / (arguments.output_height * arguments.output_width) * arguments.input_height * arguments.input_width;
    }
    return WordPairs(arguments.a).at[INPUT_SCALE + row];
}

uint padding_word(uint row) {
    return input_quantization(row).y * 0x01010101u;
}

ColumnTerms column_terms(uint column) {
    uint table_quads = CEIL_DIV(arguments.n, 8) * 2;
    uint quad = arguments.n * k_vectors + min((first_column + column) / 4, table_quads - 1);
    WordQuads tables = WordQuads(arguments.b);
    uvec4 zeros = uvec4(0);
    if (HAS_ZERO_POINTS) zeros = tables.at[quad + 2 * table_quads];
    return ColumnTerms(bias_at(column), uintBitsToFloat(tables.at[quad]), ivec4(tables.at[quad + table_quads]),
                       uintBitsToFloat(zeros));
}

uvec4 residual_of_sums(uint row, uint column) {
    if (!has(RESIDUAL_HAS_CODES)) return residual_at(row, column);
    uint index = (first_row + row) * arguments.residual_row_stride + first_column + column;
    return uvec4(in_bounds(row, column) ? Words(arguments.residual).at[index / 4] : 0);
}

vec4 decode_residual(uvec4 fetched) {
    if (!has(RESIDUAL_HAS_CODES)) return decode_floats(STORAGE, fetched);
    return (vec4(fetched.xxxx >> uvec4(0, 8, 16, 24) & 255) - RESIDUAL_ZERO) * RESIDUAL_SCALE;
}

void finish_sums(uint row, uint column, Sums sums, ColumnTerms terms, uvec4 residual) {
    uvec2 quantization = input_quantization(row);
    int zero = int(quantization.y) - 128;
    // Every tile must round alike, so that a batch of any size gives the same bits.
    precise vec4 x = vec4(sums - zero * terms.code_sums);
    if (HAS_ZERO_POINTS) {
        int depth = int(k_vectors / channel_vectors * arguments.channels);
        x = fma(terms.zeros, vec4(zero * depth - row_sums[row]), x);
    }
    x = fma(x, terms.scales * uintBitsToFloat(quantization.x), terms.bias);
    if (has(ROUNDS_BEFORE_RESIDUAL)) x = apply_function(QUANTIZE, x, arguments.alpha, arguments.beta);
    x += decode_residual(residual);

    vec4 result = activate(x);
    if (RESULT_SCALE == 0) {
        store_at(row, column, result);
        return;
    }
    vec4 steps = quantize_to_steps(result, RESULT_SCALE, -float(RESULT_ZERO), RESULT_HIGHEST_STEP);
    if (!has(RESULT_HAS_CODES)) {
        store_at(row, column, steps * RESULT_SCALE);
    } else if (in_bounds(row, column)) {
        uint index = (first_row + row) * arguments.result_row_stride + first_column + column;
        Words(arguments.result).at[index / 4] = pack_codes(steps + RESULT_ZERO);
    }
}
