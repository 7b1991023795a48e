// Kernels that sum over one axis. A workgroup takes several rows, and `lanes` threads share each, four elements at a
// time.
//
// Operand 0 is the result and operand 1 the input.

// What a lane has made of its elements.
#ifndef Partial
#define Partial vec2
#endif

// Four bits for each operand.
layout(constant_id = 1) const uint STORAGES = 0;

struct Operand {
    Address base;
    // Along the row, then for the three axes that count rows, innermost first.
    uint stride, strides[3];
};

layout(push_constant) uniform Arguments {
    uint first_group;
    // Bits 0 to 3: an operand allows wide accesses. Bits 4 to 7: it is present. Bit 8: neighbouring threads take
    // neighbouring rows, because those are what is contiguous.
    uint flags;
    Operand operands[4];
    uint row_size, sizes[3];
    uint lanes;
    float epsilon;
} arguments;

shared Partial partials[THREADS];

uint starts[4];
uint lane, lane_spacing;
// 0 for a thread past the last row, which must still reach every barrier.
uint row_length;

void locate() {
    uint thread = gl_LocalInvocationIndex, rows = THREADS / arguments.lanes;
    bool across = (arguments.flags & 256) != 0;
    lane = across ? thread / rows : thread % arguments.lanes;
    lane_spacing = across ? rows : 1;
    uint rest = (arguments.first_group + gl_WorkGroupID.x) * rows + (across ? thread % rows : thread / arguments.lanes);
    starts = uint[](0, 0, 0, 0);
    [[unroll]] for (uint axis = 0; axis < 3; axis++) {
        if (arguments.sizes[axis] == 1) break;
        uint along = rest % arguments.sizes[axis];
        rest /= arguments.sizes[axis];
        [[unroll]] for (uint operand = 0; operand < 4; operand++) {
            starts[operand] += along * arguments.operands[operand].strides[axis];
        }
    }
    row_length = rest == 0 ? arguments.row_size : 0;
}

#define FOR_EACH_QUAD(at) for (uint at = lane * 4; at < row_length; at += arguments.lanes * 4)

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

// The sum of those lanes of `x`, found at `at`, that lie in the row.
float sum_inside(vec4 x, uint at) {
    x = mix(vec4(0), x, first_lanes(row_length - at));
    return (x.x + x.y) + (x.z + x.w);
}

// Each kernel says how two partial results combine.
Partial combine(Partial a, Partial b);

// Combines the partial results of a row's lanes, and gives each of them the whole.
Partial combine_lanes(Partial partial) {
    // Two rounds of this many steps take less time than a barrier for each halving.
    const uint FEW = 16;
    uint thread = gl_LocalInvocationIndex, first = thread - lane * lane_spacing;
    partials[thread] = partial;
    barrier();
    if (arguments.lanes > FEW) {
        if (lane < FEW) {
            for (uint at = FEW; at < arguments.lanes; at += FEW) {
                partial = combine(partial, partials[thread + at * lane_spacing]);
            }
            partials[thread] = partial;
        }
        barrier();
    }
    partial = partials[first];
    for (uint at = 1; at < min(arguments.lanes, FEW); at++) {
        partial = combine(partial, partials[first + at * lane_spacing]);
    }
    barrier();
    return partial;
}
