// LayerNorm and RMSNorm of contiguous rows whose length is a constant. `ROW_THREADS` threads hold a whole row in
// registers, so every load starts at once. Operands 2 and 3 are the scale and the bias.

layout(constant_id = 2) const bool CENTER = true;
layout(constant_id = 3) const uint ROW_VECTORS = 96;
layout(constant_id = 4) const uint ROW_THREADS = 32;

const uint VECTOR_QUADS = VECTOR_WIDTH / 4;
const uint THREAD_VECTORS = CEIL_DIV(ROW_VECTORS, ROW_THREADS);
const uint THREAD_QUADS = THREAD_VECTORS * VECTOR_QUADS;

// Each kernel defines how a row's threads add up their sums, and how it stores the first and last quad of a vector.
vec2 sum_over_row(vec2 sums);
void store_vector(uint index, vec4 first, vec4 last);

// Returns whether this thread's `i`th vector lies inside a row.
bool owns(uint i) {
    return row_length > 0 && (ROW_VECTORS % ROW_THREADS == 0 || i * ROW_THREADS + thread_in_row < ROW_VECTORS);
}

// The index of this thread's `i`th vector of `operand`.
uint vector_index(uint operand, uint i) {
    return starts[operand] / VECTOR_WIDTH + i * ROW_THREADS + thread_in_row;
}

// Loads this thread's `i`th quad of the scale or of the bias, undecoded. The storage of an absent operand is F32.
uvec4 fetch_parameter(uint operand, uint i, float if_absent) {
    uvec4 quad = uvec4(floatBitsToUint(if_absent));
    uint index = vector_index(operand, i / VECTOR_QUADS) * VECTOR_QUADS + i % VECTOR_QUADS;
    if (has_operand(operand) && owns(i / VECTOR_QUADS)) {
        quad = fetch_aligned(storage_of(operand), arguments.operands[operand].base, index);
    }
    return quad;
}

vec2 means_of_row(vec4 first, vec4 second) {
    vec2 sums = vec2((first.x + first.y) + (first.z + first.w), (second.x + second.y) + (second.z + second.w));
    return sum_over_row(sums) / (ROW_VECTORS * VECTOR_WIDTH);
}

// `thread` is this thread's number in the workgroup.
void normalize_row(uint thread) {
    thread_in_row = thread % ROW_THREADS;
    thread_spacing = 1;
    find_row((arguments.first_workgroup + gl_WorkGroupID.x) * (THREADS / ROW_THREADS) + thread / ROW_THREADS);
    uvec4 fetched[THREAD_VECTORS];
    REPEAT(i, THREAD_VECTORS) {
        fetched[i] = uvec4(0);
        if (owns(i)) fetched[i] = fetch_vector(storage_of(1), arguments.operands[1].base, vector_index(1, i));
    }
    uvec4 scales[THREAD_QUADS];
    uvec4 biases[THREAD_QUADS];
    REPEAT(i, THREAD_QUADS) {
        scales[i] = fetch_parameter(2, i, 1);
        biases[i] = fetch_parameter(3, i, 0);
    }
    vec4 x[THREAD_QUADS];
    vec4 sum = vec4(0);
    REPEAT(i, THREAD_QUADS) {
        uvec4 vector = fetched[i / VECTOR_QUADS];
        x[i] = decode_floats(storage_of(1), i % VECTOR_QUADS == 0 ? vector : vector.zwxy);
        sum += x[i];
    }

    float mean = CENTER ? means_of_row(sum, vec4(0)).x : 0;
    vec4 squares = vec4(0);
    sum = vec4(0);
    REPEAT(i, THREAD_QUADS) {
        precise vec4 deviation = x[i] - mean;
        x[i] = deviation;
        if (owns(i / VECTOR_QUADS)) {
            sum += deviation;
            squares += deviation * deviation;
        }
    }
    vec2 moments = means_of_row(sum, squares);
    // The rounding error of the mean is as large as the deviations in a nearly constant row, so it is subtracted too.
    float mean_error = CENTER ? moments.x : 0;
    float inverse_deviation = inversesqrt(abs(moments.y - mean_error * mean_error) + arguments.epsilon);
    REPEAT(i, THREAD_QUADS) {
        vec4 scale = decode_floats(storage_of(2), scales[i]);
        x[i] = (x[i] - mean_error) * inverse_deviation * scale + decode_floats(storage_of(3), biases[i]);
    }
    REPEAT(i, THREAD_VECTORS) {
        if (owns(i)) store_vector(vector_index(0, i), x[i * VECTOR_QUADS], x[(i + 1) * VECTOR_QUADS - 1]);
    }
    report_saturation();
}
