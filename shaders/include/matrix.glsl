// Fragments of whatever shape the device offers. They are filled from shared memory, and emptied into it.

#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_shader_subgroup_basic : require

layout(constant_id = 16) const uint FRAGMENT_ROWS = 16;
layout(constant_id = 17) const uint FRAGMENT_COLUMNS = 16;
layout(constant_id = 18) const uint FRAGMENT_DEPTH = 16;
layout(constant_id = 19) const uint SUBGROUP = 32;

#define LeftFragment coopmat<float16_t, gl_ScopeSubgroup, FRAGMENT_ROWS, FRAGMENT_DEPTH, gl_MatrixUseA>
#define RightFragment coopmat<float16_t, gl_ScopeSubgroup, FRAGMENT_DEPTH, FRAGMENT_COLUMNS, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, FRAGMENT_ROWS, FRAGMENT_COLUMNS, gl_MatrixUseAccumulator>
#define ROW_MAJOR gl_CooperativeMatrixLayoutRowMajor
#define COLUMN_MAJOR gl_CooperativeMatrixLayoutColumnMajor

#include "halves.glsl"
