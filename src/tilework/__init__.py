"""Neural networks and tensor operators on any OpenCL or OpenGL ES GPU."""
