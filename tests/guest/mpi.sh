# shellcheck shell=bash disable=SC2034
# How Open MPI starts two ranks on Soft-RoCE.

mpirun=(mpirun --allow-run-as-root -np 2 --oversubscribe --bind-to none --mca mpi_yield_when_idle 1
  --mca btl self --mca osc ^ucx)
# UCX would drop the datagrams that Soft-RoCE loops back, and libfabric ask for too large a queue.
# shellcheck disable=SC2054
over_ucx=(--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_NET_DEVICES=rxe0:1
  -x UCX_TLS=rc_verbs,ud_verbs,self -x UCX_IB_GID_INDEX=1 -x UCX_UD_ETH_DGID_CHECK=n)
over_libfabric=(--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include verbs -x FI_UNIVERSE_SIZE=4)
