# shellcheck shell=bash disable=SC2034
# How Open MPI starts two ranks on Soft-RoCE, and the check with NetPIPE.

mpirun=(mpirun --allow-run-as-root -np 2 --oversubscribe --bind-to none --mca mpi_yield_when_idle 1 --mca osc ^ucx)
# UCX would drop the datagrams that Soft-RoCE loops back, and libfabric ask for too large a queue.
# shellcheck disable=SC2054
over_ucx=(--mca btl self --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_NET_DEVICES=rxe0:1
  -x UCX_TLS=rc_verbs,ud_verbs,self -x UCX_IB_GID_INDEX=1 -x UCX_UD_ETH_DGID_CHECK=n)
# In place of the option in `mpirun`, for one-sided calls through UCX.
one_sided_by_ucx=("${mpirun[@]/^ucx/ucx}" --mca opal_common_ucx_tls any --mca opal_common_ucx_devices any)
over_libfabric=(--mca btl self --mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include verbs -x FI_UNIVERSE_SIZE=4)
# shellcheck disable=SC2054
over_uct=(--mca btl self,uct --mca pml ob1 --mca btl_uct_memory_domains rxe0 --mca btl_uct_transports rc_verbs,ud_verbs
  -x UCX_IB_GID_INDEX=1 -x UCX_UD_ETH_DGID_CHECK=n)

# netpipe_registrations LIBRARIES OPTION...: prints the kernel registrations of both ranks. NetPIPE checks each message.
netpipe_registrations() {
  timeout 300 "${mpirun[@]}" "${@:2}" -x PRINT_REGISTRATIONS=1 -x LD_PRELOAD="$1 $PWD/lib/libkernel-registrations.so" \
    /usr/bin/NPopenmpi -i -l 32768 -u 262144 -n 50 -p 0 -o /var/tmp/netpipe 2>&1 | tee /var/tmp/netpipe.log |
    awk '/^kernel registrations: / { sum += $3; ++ranks } /Integrity check passed/ { ++sizes } /failed|pinwatch/ { bad = 1 }
         END { print sum; exit bad || ranks != 2 || sizes < 7 }' ||
    { echo "NetPIPE failed with the preload '$1'" | cat - /var/tmp/netpipe.log >&2; return 1; }
}

# The options turn the middleware's cache off. The preload must then save nine registrations in ten.
# libfabric now and then crashes in MPI_Finalize by itself, so the run without the preload gets a second try.
netpipe() {
  local alone preloaded
  { alone=$(netpipe_registrations "" "$@") || alone=$(netpipe_registrations "" "$@"); } &&
    preloaded=$(netpipe_registrations "$PWD/lib/libpinwatch-preload.so" "$@") &&
    echo "NetPIPE: $alone kernel registrations alone, and $preloaded with the preload" && ((preloaded > 0 && 10 * preloaded <= alone))
}
