"""Shuffles and cooperative matrices in plain OpenCL C, for a device that has neither."""

import dataclasses
import re

USED = re.compile(r"\b(from_item\d*|subgroup_index)\(")

# A work-item holds sums that are a sub-group's size apart, and the left operand's row for each.
# The right operand is only its place in local memory.
_MATRICES = """
#define HELD (ROWS * COLUMNS / SIZE)
typedef struct { uint4 rows[HELD][2]; } left;
typedef struct { __local const uchar* start; int pitch; bool by_rows; } right;
typedef struct { SUM of[HELD]; } sums;
#define EACH_SUM for (int i = 0, at = get_local_id(0) % SIZE; i < HELD; i++, at += SIZE)
#define subgroup_index() ((int)get_local_id(0) / SIZE)
#define load_by_rows(x, tile, slot, pitch) load(&x, &tile[slot], pitch, true)
#define load_by_columns(x, tile, slot, pitch) load(&x, &tile[slot], pitch, false)
#define zero_sums(type) (sums){{0}}
__attribute__((overloadable)) void load(left* x, __local uint4* start, int pitch, bool by_rows) {
    EACH_SUM for (int k = 0; k < 2; k++) x->rows[i][k] = start[at / COLUMNS * pitch + k];
}
__attribute__((overloadable)) void load(right* x, __local uint4* start, int pitch, bool by_rows) {
    *x = (right){(__local uchar*)start, pitch, by_rows};
}
#define ELEMENT(space, line, i, sign) (sign == 's' ? ((space char*)(line))[i] \\
    : sign == 'u' ? ((space uchar*)(line))[i] : vload_half(i, (space half*)(line)))
__attribute__((noinline)) sums multiply_matrices(left a, right b, sums c) {
    EACH_SUM for (int k = 0, column = at % COLUMNS; k < DEPTH; k++) {
        __local const uchar* line = b.start + 16 * b.pitch * (b.by_rows ? k : column);
        SUM factor = ELEMENT(__local, line, b.by_rows ? column : k, SIGN_B);
        c.of[i] += factor * (SUM)ELEMENT(__private, a.rows[i], k, SIGN_A);
    }
    return c;
}
void store_by_rows(sums c, __local uint4* tile, int slot, int pitch) {
    EACH_SUM ((__local SUM*)(tile + slot + at / COLUMNS * pitch))[at % COLUMNS] = c.of[i];
}
"""
# As on a GPU, a work-item outside the sub-group cannot be reached.
_SHUFFLES = """
uint4 swapped(__local uint4* swap, uint4 words, int item) {
    barrier(CLK_LOCAL_MEM_FENCE);
    swap[get_local_id(0)] = words;
    barrier(CLK_LOCAL_MEM_FENCE);
    return swap[get_local_id(0) / SIZE * SIZE + (item & (SIZE - 1))];
}
#define from_item(words, item) swapped(swap, (uint4)(words), item).x
#define from_item2(words, item) swapped(swap, (uint4)(words, words), item).xy
#define from_item4(words, item) swapped(swap, words, item)
"""


def emulated(dialect, kernel, limits):
    assert kernel.group_size % limits.subgroup_size == 0, kernel.name
    words, local = f"#define SIZE {limits.subgroup_size}\n", kernel.local_memory
    if found := re.search(r"matrix_sums_(\w+)", kernel.body):
        (shape,) = (x for x in limits.matrix_shapes if x.operands == found[1])
        kind = shape.operands
        names = {
            **{"ROWS": shape.rows, "COLUMNS": shape.columns, "DEPTH": shape.depth},
            **{"SUM": "float" if kind == "half" else "int", f"matrix_sums_{kind}": "sums"},
            **{"SIGN_A": repr(kind[0]), "SIGN_B": repr(kind[1])},
            **{f"matrix_a_{kind}": "left", f"matrix_b_{kind}": "right"},
        }
        words += "".join(f"#define {x} {y}\n" for x, y in names.items()) + _MATRICES
    if "from_item" in kernel.body:
        words += _SHUFFLES
        local += f"\nGROUP_SHARED uint4 swap[{kernel.group_size}];"
    # The prefix hides the word from the dialect, which would define it its own way.
    body = kernel.body.replace("from_item", "plain_from_item")
    source = dialect.source(dataclasses.replace(kernel, body=body, local_memory=local))
    return words + source.replace("plain_", "")
