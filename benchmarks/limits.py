"""Measures how fast this machine can multiply, and how fast it can read memory."""

import os
import pathlib
import subprocess
import tempfile
import timeit

import torch

# Independent chains of multiply-adds on the widest vectors, on every core.
SOURCE = """
#include <omp.h>
#include <stdio.h>
#if defined(__AVX512F__)
enum { LANES = 16 };
#elif defined(__AVX__)
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif
typedef float Floats __attribute__((vector_size(4 * LANES)));
volatile float one = 1;
int main(void) {
  enum { CHAINS = 12, TURNS = 20000000 };
  double start = omp_get_wtime();
#pragma omp parallel
  {
    Floats x[CHAINS], factor = one - (Floats){0};
    for (int i = 0; i < CHAINS; ++i) x[i] = factor * one;
    for (int turn = 0; turn < TURNS; ++turn) {
#pragma GCC unroll 12
      for (int i = 0; i < CHAINS; ++i) x[i] = x[i] * factor + factor;
    }
    for (int i = 1; i < CHAINS; ++i) x[0] += x[i];
    for (int i = 0; i < LANES; ++i) one = x[0][i] > 0;
  }
  printf("%f", 2.0 * LANES * CHAINS * TURNS * omp_get_max_threads() / (omp_get_wtime() - start));
}
"""


def float32_flops_per_second() -> float:
    with tempfile.TemporaryDirectory() as directory:
        program = pathlib.Path(directory, "multiply")
        compiler = [os.environ.get("CC", "cc"), "-O2", "-march=native", "-fopenmp", "-xc", "-"]
        subprocess.run([*compiler, "-o", program], input=SOURCE, text=True, check=True)
        return max(float(subprocess.check_output([program])) for _ in range(8))


def bytes_per_second() -> float:
    large = torch.ones(1 << 28)
    return large.nbytes / min(timeit.repeat(large.sum, number=1, repeat=12))
