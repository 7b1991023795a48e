// The unit in which portable kernels load their operands: a vector of four floats, whatever their storage.

#define Vector vec4
const uint VECTOR_WIDTH = 4;
const uint ZEROS_OF_A = 0;

#define fetch_vector fetch_aligned
#define decode_vector decode_floats
#define vector_of_codes(fetched) decode_codes(fetched, 0)

Vector keep_first(Vector vector, int count) {
    return mix(Vector(0), vector, lessThan(ivec4(0, 1, 2, 3), ivec4(count)));
}

Vector drop_first(Vector vector, int count) {
    return mix(vector, Vector(0), lessThan(ivec4(0, 1, 2, 3), ivec4(count)));
}

float add_dot(float sum, vec4 a, vec4 b) {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}
