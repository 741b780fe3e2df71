// Times Open MPI's all-reduce of a float32 array in place.
//
// Usage: mpirun -n 2 open_mpi BYTES STEPS

#include <mpi.h>

#include <algorithm>
#include <cstdio>
#include <string>
#include <vector>

int main(int argc, char** argv) {
  constexpr int kWarmup = 4;
  if (argc != 3) return fprintf(stderr, "Usage: open_mpi BYTES STEPS\n"), 2;
  std::vector<float> values(std::stoul(argv[1]) / sizeof(float));
  std::vector<double> times(std::stoul(argv[2]));
  MPI_Init(&argc, &argv);
  for (int step = -kWarmup; step < static_cast<int>(times.size()); ++step) {
    const double start = MPI_Wtime();
    MPI_Allreduce(MPI_IN_PLACE, values.data(), values.size(), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    if (step >= 0) times[step] = 1e3 * (MPI_Wtime() - start);
  }
  std::sort(times.begin(), times.end());
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  if (rank == 0) printf("{\"median_ms\": %.5f}\n", times[times.size() / 2]);
  return MPI_Finalize();
}
