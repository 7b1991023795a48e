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
