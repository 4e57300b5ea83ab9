"""Random numbers: the stream of words, each distribution, and the kernels that run them."""
