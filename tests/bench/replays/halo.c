/* Heat diffusion on a periodic grid, with a block for each rank: halo STEPS
 *
 * The two faces that are contiguous are sent from the grid itself. The other four are packed into
 * buffers that live for one step. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { kAxes = 3, kFaces = 2 * kAxes };
static const size_t kSides[kAxes] = {66, 50, 82}; /* with the halo */
static const size_t kStrides[kAxes] = {(size_t)50 * 82, 82, 1};
static const size_t kCells = (size_t)66 * 50 * 82;

static void copy_face(double* grid, int axis, size_t layer, double* packed, int into_grid) {
  const int one = (axis + 1) % kAxes;
  const int other = (axis + 2) % kAxes;
  for (size_t row = 0; row < kSides[one]; ++row) {
    for (size_t column = 0; column < kSides[other]; ++column, ++packed) {
      double* cell = &grid[layer * kStrides[axis] + row * kStrides[one] + column * kStrides[other]];
      *(into_grid ? cell : packed) = *(into_grid ? packed : cell);
    }
  }
}

static size_t halo_layer(int face) { return face % 2 != 0 ? kSides[face / 2] - 1 : 0; }
static size_t inner_layer(int face) { return face % 2 != 0 ? kSides[face / 2] - 2 : 1; }

static void exchange(double* grid, MPI_Comm ranks) {
  MPI_Request requests[2 * kFaces];
  double* out[kFaces];
  double* in[kFaces];
  for (int face = 0; face < kFaces; ++face) {
    const int axis = face / 2;
    const size_t cells = kCells / kSides[axis];
    int from = 0;
    int to = 0;
    MPI_Cart_shift(ranks, axis, face % 2 != 0 ? 1 : -1, &from, &to);
    out[face] = axis == 0 ? grid + inner_layer(face) * cells : malloc(cells * sizeof(double));
    in[face] = axis == 0 ? grid + halo_layer(face ^ 1) * cells : malloc(cells * sizeof(double));
    if (axis != 0) copy_face(grid, axis, inner_layer(face), out[face], 0);
    MPI_Irecv(in[face], (int)cells, MPI_DOUBLE, from, face, ranks, &requests[face]);
    MPI_Isend(out[face], (int)cells, MPI_DOUBLE, to, face, ranks, &requests[kFaces + face]);
  }
  MPI_Waitall(2 * kFaces, requests, MPI_STATUSES_IGNORE);
  for (int face = 2; face < kFaces; ++face) {
    copy_face(grid, face / 2, halo_layer(face ^ 1), in[face], 1);
    free(in[face]);
    free(out[face]);
  }
}

static void relax(const double* grid, double* next) {
  for (size_t cell = kStrides[0]; cell < kCells - kStrides[0]; ++cell) {
    next[cell] = 0;
    for (int axis = 0; axis < kAxes; ++axis) {
      next[cell] += (grid[cell - kStrides[axis]] + grid[cell + kStrides[axis]]) / kFaces;
    }
  }
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int count = 0;
  int shape[kAxes] = {0};
  MPI_Comm ranks;
  MPI_Comm_size(MPI_COMM_WORLD, &count);
  MPI_Dims_create(count, kAxes, shape);
  MPI_Cart_create(MPI_COMM_WORLD, kAxes, shape, (int[kAxes]){1, 1, 1}, 0, &ranks);
  double* grids[2] = {calloc(kCells, sizeof(double)), calloc(kCells, sizeof(double))};
  grids[0][kCells / 2] = 1;
  const long steps = argc > 1 ? strtol(argv[1], NULL, 10) : 1;
  for (long step = 0; step < steps; ++step) {
    exchange(grids[step % 2], ranks);
    relax(grids[step % 2], grids[1 - step % 2]);
  }
  printf("%g\n", grids[steps % 2 != 0][kCells / 2]);
  free(grids[0]);
  free(grids[1]);
  return MPI_Finalize();
}
