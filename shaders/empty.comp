#version 450
// Does nothing, so that a device has something to do.

layout(local_size_x_id = 0) in;

void main() {}
