"""Sends through a buffer that is mapped, registered and closed again and again."""
import ctypes
import mmap

import pyverbs.enums as e
from pyverbs.addr import AHAttr, GlobalRoute
from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, RecvWR, SendWR

SIZE = 8192
context = Context(name="rxe0")
domain = PD(context)
completions = CQ(context, 8)
sender, receiver = (QP(domain, QPInitAttr(qp_type=e.IBV_QPT_RC, scq=completions, rcq=completions, cap=QPCap(4, 4)))
                    for _ in range(2))
for pair, peer in ((sender, receiver), (receiver, sender)):
    settings = QPAttr()
    settings.ah_attr = AHAttr(gr=GlobalRoute(dgid=context.query_gid(1, 1), sgid_index=1), is_global=1, port_num=1)
    settings.dest_qp_num = peer.qp_num
    settings.path_mtu = e.IBV_MTU_1024
    pair.to_rts(settings)

sink = MR(domain, SIZE, e.IBV_ACCESS_LOCAL_WRITE)
keys = set()
for letter in b"abc":
    with mmap.mmap(-1, SIZE, flags=mmap.MAP_PRIVATE) as buffer:
        address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        buffer[:] = bytes([letter]) * SIZE
        for _ in range(2):
            source = MR(domain, SIZE, 0, address=address)
            keys.add(source.lkey)
            receiver.post_recv(RecvWR(num_sge=1, sg=[SGE(sink.buf, SIZE, sink.lkey)]))
            sender.post_send(SendWR(num_sge=1, sg=[SGE(address, SIZE, source.lkey)]))
            done = []
            while len(done) < 2:
                done += completions.poll(2)[1]
            assert [one.status for one in done] == [e.IBV_WC_SUCCESS] * 2
            assert sink.read(SIZE, 0) == buffer[:]
            source.close()
print(f"6 messages arrived, under {len(keys)} keys")
