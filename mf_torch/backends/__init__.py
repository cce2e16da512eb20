"""Where arrays live and which kernels process them: numpy and numba, or a torch device."""
