// Indexing for operands that have one shape but different strides. A thread takes four elements of the innermost axis.
//
// Operand 0 is the result. With fewer operands, more axes fit in the push constants.

layout(constant_id = 1) const uint OPERANDS = 2;
// The storage of each operand, in four bits.
layout(constant_id = 2) const uint STORAGES = 0;
const uint RANK = OPERANDS == 2 ? 8 : OPERANDS == 3 ? 5 : 4;

layout(push_constant) uniform Arguments {
    uint first_workgroup;
    // A bit for each operand that allows wide accesses.
    uint aligned;
    // Either an address for reporting faults or two parameters, depending on the kernel.
    uvec2 extra;
    // The operands' addresses, then for each axis from the innermost its size and the operands' strides.
    uint words[28];
} arguments;

uint positions[OPERANDS];
uint live_components;

uint storage_of(uint operand) {
    return (STORAGES >> (4 * operand)) & 15;
}

uint axis_word(uint axis, uint word) {
    return arguments.words[2 * OPERANDS + axis * (OPERANDS + 1) + word];
}

// Finds this thread's elements. Returns false if the thread has none.
bool locate_elements() {
    uint rest = (arguments.first_workgroup + gl_WorkGroupID.x) * THREADS + gl_LocalInvocationIndex;
    [[unroll]] for (uint operand = 0; operand < OPERANDS; operand++) positions[operand] = 0;
    [[unroll]] for (uint axis = 0; axis < RANK; axis++) {
        uint size = axis_word(axis, 0);
        if (axis > 0 && size == 1) break;
        uint steps = axis == 0 ? CEIL_DIV(size, 4) : size;
        uint position_on_axis = rest % steps * (axis == 0 ? 4 : 1);
        rest /= steps;
        if (axis == 0) live_components = min(size - position_on_axis, 4);
        [[unroll]] for (uint operand = 0; operand < OPERANDS; operand++) {
            positions[operand] += position_on_axis * axis_word(axis, 1 + operand);
        }
    }
    return rest == 0;
}

Quad quad_of(uint operand) {
    Address base = Address(arguments.words[2 * operand], arguments.words[2 * operand + 1]);
    return Quad(base, positions[operand], axis_word(0, 1 + operand), live_components,
                (arguments.aligned >> operand & 1) != 0);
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
