"""Fits a network of three layers on two ranks, as one writes it with NumPy: training.py STEPS

Every array that is sent or received is a temporary.
"""

import sys

import numpy
from mpi4py import MPI

world = MPI.COMM_WORLD
random = numpy.random.default_rng(world.rank)
weights = [random.normal(size=shape) * 0.1 for shape in ((64, 192), (192, 256), (256, 16))]
for _ in range(int(sys.argv[1])):
    own = random.normal(size=(128, 64))
    theirs = numpy.empty_like(own[64:])
    peer = (world.rank + 1) % world.size
    MPI.Request.Waitall([world.Isend(own[64:] * 0.5, peer), world.Irecv(theirs, peer)])
    layers = [numpy.concatenate((own[:64], theirs))]
    for matrix in weights:
        layers.append(numpy.tanh(layers[-1] @ matrix))
    error = layers[-1] - layers[0][:, :16]
    for index in reversed(range(len(weights))):
        error = error * (1 - layers[index + 1] ** 2)
        total = numpy.empty_like(weights[index])
        world.Allreduce(layers[index].T @ error, total)
        error = error @ weights[index].T
        weights[index] = weights[index] - 1e-4 * total
