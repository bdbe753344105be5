"""Makes the traces of a job, in the format of docs/trace-format.md."""
import json


def stack(function, line, middleware=0):
    inner = [{"module": "/opt/mpi/lib/libucp.so.0", "offset": hex(0x41000 + 977 * depth), "function": f"ucp_step_{depth}"} for depth in range(middleware)]
    return [*inner, {"module": "/opt/app", "offset": hex(0x1000 + line), "function": function, "file": "/src/app.c", "line": line},
            {"module": "/opt/app", "offset": "0x900", "function": "main", "file": "/src/app.c", "line": 9}]


def event(kind, rank, *, holder="verbs", time=0, start=0x7f0000000000, key=0x101, revoked=False, registered_at=(), **fields):
    place = {"start": hex(start), "end": hex(start + 0x10000)}
    return json.dumps({"type": kind, "version": 1, "time_ns": 1798200000 * 10**9 + time, "host": f"node{rank // 64}", "rank": rank,
                       "pid": 1000 + rank, "tid": 1000 + rank, **fields, **place, "lkey": key, "rkey": key,
                       "registration": {"kind": holder, **place, "lkey": key, "rkey": key, "in_use": True, "revoked": revoked,
                                        "stack": list(registered_at)}}, separators=(",", ":")) + "\n"


def revocation(rank, line=20, **more):
    return event("invalidation", rank, cause="unmapped", source="hook", stack=stack("release", line), revoked=True,
                 registered_at=stack("expose", 10), **more)


def remote_access_error(rank, **more):
    return event("remote_access_error", rank, operation="write", stack=stack("put", 30), **more)


def in_flight(rank, **more):
    return event("in_flight", rank, holder="ucx", cause="freed", source="hook", operation="send", stack=stack("post", 40, middleware=5),
                 release_stack=stack("drop", 41), **more)
