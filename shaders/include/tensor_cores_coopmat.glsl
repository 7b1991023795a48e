// Tensor cores through VK_KHR_cooperative_matrix, in whatever fragment shape the device offers. The layout of a
// fragment is opaque, so fragments are loaded from shared memory and stored to it.

#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_shader_subgroup_basic : require

layout(constant_id = 16) const uint FRAGMENT_M = 16;
layout(constant_id = 17) const uint FRAGMENT_N = 16;
layout(constant_id = 18) const uint FRAGMENT_K = 16;
layout(constant_id = 19) const uint SUBGROUP_SIZE = 32;

#ifdef INTEGERS
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#define Operand int8_t
#define Accumulator coopmat<int, gl_ScopeSubgroup, FRAGMENT_M, FRAGMENT_N, gl_MatrixUseAccumulator>
#include "vector_codes.glsl"
#else
#define Operand float16_t
#define Accumulator coopmat<float, gl_ScopeSubgroup, FRAGMENT_M, FRAGMENT_N, gl_MatrixUseAccumulator>
#include "vector_f16.glsl"
#endif

#define FragmentA coopmat<Operand, gl_ScopeSubgroup, FRAGMENT_M, FRAGMENT_K, gl_MatrixUseA>
#define FragmentB coopmat<Operand, gl_ScopeSubgroup, FRAGMENT_K, FRAGMENT_N, gl_MatrixUseB>
#define ROW_MAJOR gl_CooperativeMatrixLayoutRowMajor
#define COLUMN_MAJOR gl_CooperativeMatrixLayoutColumnMajor
