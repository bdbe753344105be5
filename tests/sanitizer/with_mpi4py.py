"""A correct two-rank job, whose buffers NumPy and pickle allocate and free."""
import numpy
from mpi4py import MPI

world = MPI.COMM_WORLD
peer = 1 - world.rank
for size in (10, 10_000, 200_000, 10_000, 200_000):
    mine, theirs = numpy.full(size, world.rank, float), numpy.empty(size)
    MPI.Request.Waitall([world.Irecv(theirs, peer), world.Isend(mine, peer)])
    assert (theirs == peer).all()
    assert world.sendrecv(bytes(size), peer, source=peer) == bytes(size)
    world.Allreduce(mine, theirs)
    assert (theirs == 1).all()
if world.rank == 0:
    print("finished")
