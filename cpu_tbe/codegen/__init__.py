"""What formats and kernels are built from: the target CPU, vector operations and the two ways to compile."""
