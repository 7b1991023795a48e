#version 450
// Does nothing. The keep-alive runs it so that an idle GPU keeps its clocks up.

layout(local_size_x_id = 0) in;

void main() {}
