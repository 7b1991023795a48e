// Indexing for operands that have one shape but different strides. A thread takes four elements of the innermost axis.
//
// Operand 0 is the result. Operands with equal strides share a column of the axis table, and a dense one needs none.

layout(constant_id = 1) const uint OPERANDS = 2;
// The storage of each operand, in four bits.
layout(constant_id = 2) const uint STORAGES = 0;

layout(push_constant) uniform Arguments {
    uint first_workgroup;
    // From bit 0, a bit for each operand that allows wide accesses. From bit 8, three bits for each operand's column,
    // or 0 if it is dense. From bit 24, the number of columns of strides. From bit 28, the number of axes.
    uint flags;
    // Either an address for reporting faults or two parameters, depending on the kernel.
    uvec2 extra;
    // The operands' addresses, then for each axis from the innermost its size and its strides. The last words may hold
    // the kernel's parameters.
    uint words[28];
} arguments;

const uint FIRST_AXIS_WORD = 2 * OPERANDS;

uint positions[OPERANDS];
uint live_components;

uint storage_of(uint operand) {
    return (STORAGES >> (4 * operand)) & 15;
}

uint column_of(uint operand) {
    return arguments.flags >> (8 + 3 * operand) & 7;
}

uint innermost_stride(uint operand) {
    return column_of(operand) == 0 ? 1 : arguments.words[FIRST_AXIS_WORD + column_of(operand)];
}

// Finds this thread's elements. Returns false if the thread has none.
bool locate_elements() {
    uint thread = (arguments.first_workgroup + gl_WorkGroupID.x) * THREADS + gl_LocalInvocationIndex;
    uint rank = arguments.flags >> 28;
    uint row_length = arguments.words[FIRST_AXIS_WORD];
    uint row_quads = CEIL_DIV(row_length, 4);
    // Divisions are slow, and the outermost axis needs none.
    uint row = 0;
    if (rank > 1) row = thread / row_quads;
    uint start = (thread - row * row_quads) * 4;
    bool is_inside = start < row_length;
    live_components = min(row_length - start, 4);
    [[unroll]] for (uint operand = 0; operand < OPERANDS; operand++) {
        positions[operand] = start * innermost_stride(operand) + (column_of(operand) == 0 ? row * row_length : 0);
    }
    uint word = FIRST_AXIS_WORD;
    [[dont_unroll]] for (uint axis = 1; axis < rank; axis++) {
        word += 1 + (arguments.flags >> 24 & 7);
        uint size = arguments.words[word];
        uint outer = 0;
        if (axis + 1 < rank) outer = row / size;
        uint index = row - outer * size;
        row = outer;
        is_inside = index < size;
        [[unroll]] for (uint operand = 0; operand < OPERANDS; operand++) {
            positions[operand] += (column_of(operand) == 0 ? 0 : index) * arguments.words[word + column_of(operand)];
        }
    }
    return is_inside;
}

Quad quad_of(uint operand) {
    Address base = Address(arguments.words[2 * operand], arguments.words[2 * operand + 1]);
    return Quad(base, positions[operand], innermost_stride(operand), live_components,
                (arguments.flags >> operand & 1) != 0);
}

// Loads this thread's elements of `operand` as `storage`, each displaced by its own entry of `shifts`.
uvec4 load_shifted(uint operand, uint storage, uvec4 shifts) {
    Quad quad = quad_of(operand);
    if (shifts == shifts.xxxx) {
        quad.index += shifts.x;
        quad.aligned = quad.aligned && shifts.x % 4 == 0;
        return decode(storage, fetch_quad(storage, quad));
    }
    uvec4 words;
    [[unroll]] for (uint component = 0; component < 4; component++) {
        uint index = quad.index + min(component, quad.count - 1) * quad.stride + shifts[component];
        words[component] = load_word(storage, quad.base, index);
    }
    return words;
}

uvec4 load_shifted(uint operand, uvec4 shifts) {
    return load_shifted(operand, storage_of(operand), shifts);
}

void report_fault(bvec4 faulty, uint fault) {
    if (any(faulty)) Words(arguments.extra).at[0] = fault;
}
