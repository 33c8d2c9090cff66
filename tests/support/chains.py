"""A chain's words in plain OpenCL C, for a CPU."""

import re

_COUNTS = """
int draw_ticket(volatile __global uint* count, int last) {
    for (;;) {
        uint seen = *count;
        if (atomic_cmpxchg(count, seen, seen >= last ? 0 : seen + 1) == seen) return seen;
    }
}
#define count_done draw_ticket
#define await_count(count, least) while (atomic_or(count, 0) < least)
#define partial_barrier(items) barrier(CLK_LOCAL_MEM_FENCE)
"""
_DEFINED = re.compile(
    r"^\w+ (draw_ticket|count_done|await_count)\(.*?^}|^#define partial_barrier[^\n]*", re.M | re.S
)


def emulated(dialect, chain):
    """A CPU has no barrier for part of a group. So the other work-items repeat that part's work,
    each set in local memory of its own.
    """
    source = _DEFINED.sub("", dialect.chain_source(chain))
    copies = chain.group_size // min(kernel.group_size for kernel in chain.kernels)
    source = source.replace("LocalMemory local_memory;", f"LocalMemory local_memory[{copies}];")
    source = source.replace("local_memory.", "local_memory[get_local_id(0) / chain_items].")
    source = source.replace("item_index() chain_item", "item_index() (chain_item % chain_items)")

    def entered(test):
        size = test[2] or chain.group_size
        return f"kernel_number == {test[1]}) {{ const int chain_items = {size};"

    test = r"kernel_number == (\d+)(?: && get_local_id\(0\) < (\d+))?\) {"
    return _COUNTS + re.sub(test, entered, source)
