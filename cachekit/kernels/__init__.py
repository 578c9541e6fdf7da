"""CPU kernels: written as LLVM vector code, compiled for this processor on first use, and kept on disk."""
