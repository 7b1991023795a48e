// A range that holds 0, as the bits of its lowest and its highest end. Floats of one sign compare as their bits do, and
// NaN is then beyond every number, so it is not lost.

const uvec2 RANGE_OF_ZERO = uvec2(0x80000000u, 0);

shared uint shared_lowest;
shared int shared_highest;

uvec2 join(uvec2 a, uvec2 b) {
    return uvec2(max(a.x, b.x), max(int(a.y), int(b.y)));
}

// Joins the ranges of all threads. Every thread must call this, once.
uvec2 join_workgroup(uvec2 range) {
    if (gl_LocalInvocationIndex == 0) {
        shared_lowest = range.x;
        shared_highest = int(range.y);
    }
    barrier();
    atomicMax(shared_lowest, range.x, gl_ScopeWorkgroup, gl_StorageSemanticsNone, gl_SemanticsRelaxed);
    atomicMax(shared_highest, int(range.y), gl_ScopeWorkgroup, gl_StorageSemanticsNone, gl_SemanticsRelaxed);
    barrier();
    return uvec2(shared_lowest, shared_highest);
}

// Returns the range of this thread's quads of `x`. They start at element `first`, and lie `spacing` apart.
uvec2 range_of_quads(uint storage, Quad x, uint first, uint spacing) {
    // The quads whose loads overlap.
    const uint BATCH = 8;
    uvec2 range = RANGE_OF_ZERO;
    for (uint start = first; start < x.count; start += BATCH * spacing) {
        uvec4 fetched[BATCH];
        REPEAT(i, BATCH) {
            uint at = start + i * spacing;
            fetched[i] = uvec4(0);
            if (at < x.count) fetched[i] = fetch_quad(storage, Quad(x.base, x.index + at, 1, x.count - at, x.aligned));
        }
        REPEAT(i, BATCH) {
            uvec4 bits = decode(storage, fetched[i]);
            range = join(join(range, join(bits.xx, bits.yy)), join(bits.zz, bits.ww));
        }
    }
    return range;
}
