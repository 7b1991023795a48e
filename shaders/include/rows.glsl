// What the kernels that reduce along one axis share. A workgroup takes several rows. `row_threads` threads share each
// row, and take four elements at a time.
//
// Operand 0 is the result, and operand 1 is the input.

// The type of one thread's partial result.
#ifndef Partial
#define Partial vec2
#endif

// The storage of each operand, in four bits.
layout(constant_id = 1) const uint STORAGES = 0;

struct Operand {
    Address base;
    // The stride along the row, and the strides of the three outer axes, innermost first.
    uint stride;
    uint strides[3];
};

layout(push_constant) uniform Arguments {
    uint first_workgroup;
    // Bits 0 to 3 mark the operands that allow wide accesses, and bits 4 to 7 those that are present. Bit 8 makes
    // neighbouring threads take neighbouring rows, for inputs that are contiguous across rows.
    uint flags;
    Operand operands[4];
    uint row_size;
    uint sizes[3];
    uint row_threads;
    float epsilon;
} arguments;

shared Partial partials[THREADS];

uint starts[4];
uint thread_in_row;
// The distance within the workgroup between two threads of the same row.
uint thread_spacing;
// The length is 0 for a thread past the last row, which must still reach every barrier.
uint row_length;

// Sets `starts` and `row_length` for row number `rest`.
void find_row(uint rest) {
    starts = uint[](0, 0, 0, 0);
    [[unroll]] for (uint axis = 0; axis < 3; axis++) {
        uint size = arguments.sizes[axis];
        // Most tensors have one outer axis, and so need no division.
        bool is_outermost = axis == 2 || arguments.sizes[min(axis + 1, 2)] == 1;
        uint position_on_axis = rest;
        [[dont_flatten]] if (!is_outermost) {
            rest /= size;
            position_on_axis -= rest * size;
        }
        [[unroll]] for (uint operand = 0; operand < 4; operand++) {
            starts[operand] += position_on_axis * arguments.operands[operand].strides[axis];
        }
        row_length = position_on_axis < size ? arguments.row_size : 0;
        if (is_outermost) break;
    }
}

void locate_row() {
    uint thread = gl_LocalInvocationIndex;
    uint rows = THREADS / arguments.row_threads;
    bool interleaves_rows = (arguments.flags & 256) != 0;
    thread_in_row = interleaves_rows ? thread / rows : thread % arguments.row_threads;
    thread_spacing = interleaves_rows ? rows : 1;
    uint row_in_workgroup = interleaves_rows ? thread % rows : thread / arguments.row_threads;
    find_row((arguments.first_workgroup + gl_WorkGroupID.x) * rows + row_in_workgroup);
}

#define FOR_EACH_QUAD(at) for (uint at = thread_in_row * 4; at < row_length; at += arguments.row_threads * 4)

uint storage_of(uint operand) {
    return (STORAGES >> (4 * operand)) & 15;
}

bool has_operand(uint operand) {
    return (arguments.flags >> (4 + operand) & 1) != 0;
}

Quad quad_of(uint operand, uint at) {
    uint stride = arguments.operands[operand].stride;
    bool aligned = (arguments.flags >> operand & 1) != 0;
    return Quad(arguments.operands[operand].base, starts[operand] + at * stride, stride, row_length - at, aligned);
}

vec4 load_row(uint operand, uint at) {
    return load_floats(storage_of(operand), quad_of(operand, at));
}

void store_row(uint at, vec4 x) {
    store_floats(storage_of(0), quad_of(0, at), x);
}

// Sums the components of `x` that lie inside the row. `at` is the position of the first.
float sum_inside(vec4 x, uint at) {
    x = mix(vec4(0), x, first_components(row_length - at));
    return (x.x + x.y) + (x.z + x.w);
}

// Each kernel defines how two partial results combine.
Partial combine(Partial a, Partial b);

// Combines the partial results of a row's threads, and returns the total to each of them.
Partial reduce_row(Partial partial, uint row_threads) {
    // Two rounds of this many steps take less time than a barrier for each halving.
    const uint FAN_IN = 16;
    uint thread = gl_LocalInvocationIndex;
    uint first = thread - thread_in_row * thread_spacing;
    partials[thread] = partial;
    barrier();
    if (row_threads > FAN_IN) {
        if (thread_in_row < FAN_IN) {
            for (uint at = FAN_IN; at < row_threads; at += FAN_IN) {
                partial = combine(partial, partials[thread + at * thread_spacing]);
            }
            partials[thread] = partial;
        }
        barrier();
    }
    partial = partials[first];
    for (uint at = 1; at < min(row_threads, FAN_IN); at++) {
        partial = combine(partial, partials[first + at * thread_spacing]);
    }
    barrier();
    return partial;
}

Partial reduce_row(Partial partial) {
    return reduce_row(partial, arguments.row_threads);
}
